# @package _global_
# Exponent scaling at nine values of k, at the paper's size.
defaults:
  - /size: paper
  - override /data: paper_mix
  - override /protection: exponent_scaling
fault:
  module: random
  layer: random
  rank: random
  rate: 1.0
  phase: backward
  elements: 10
train:
  on_nonfinite: propagate
sweep:
  - &llama
    model: llama3_2_1b
    data.tokenizer: meta-llama/Llama-3.2-1B
    protection.exponent_scaling.k: 0,3,6,9,12,15,18,21,24
    fault.seed: range(8)
  - <<: *llama
    model: qwen3_0_6b
    data.tokenizer: Qwen/Qwen3-0.6B
