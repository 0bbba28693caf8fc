# @package _global_
# The k that exponent scaling holds along a whole training run, at the paper's size.
defaults:
  - /size: paper
  - override /data: paper_mix
  - override /fault: none
  - override /protection: exponent_scaling
train:
  checkpoint_step: 0
  steps: 2036
  clean_runs: 2  # No D is measured.
sweep:
  - model: llama3_2_1b
    data.tokenizer: meta-llama/Llama-3.2-1B
  - model: qwen3_0_6b
    data.tokenizer: Qwen/Qwen3-0.6B
