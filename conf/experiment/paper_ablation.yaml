# @package _global_
# The paper's evaluation at its own size: each protection alone and together.
defaults:
  - /size: paper
  - override /data: paper_mix
fault:
  module: random
  layer: random
  rank: random
  rate: 1.0
  phase: random
train:
  on_nonfinite: propagate
sweep:
  - &llama
    model: llama3_2_1b
    data.tokenizer: meta-llama/Llama-3.2-1B
    fault.elements: 10,1000,100000
    protection: none,qk_recompute,residual_guard,exponent_scaling,trainsdc
    fault.seed: range(8)
  - &qwen
    <<: *llama
    model: qwen3_0_6b
    data.tokenizer: Qwen/Qwen3-0.6B
  - {<<: *llama, protection: none, train.on_nonfinite: skip}
  - {<<: *qwen, protection: none, train.on_nonfinite: skip}
