# @package _global_
# The k that exponent scaling holds along a whole training run without faults.
defaults:
  - override /fault: none
  - override /protection: exponent_scaling
train:
  checkpoint_step: 0
  steps: 400
  clean_runs: 2  # No D is measured.
sweep:
  - model: tiny_llama,tiny_qwen3
    train.seed: 0,1
