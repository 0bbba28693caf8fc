# @package _global_
# Each of the paper's protections alone and together, against a fault on every step at a random site.
fault:
  module: random
  layer: random
  phase: random
  rank: random
  rate: 1.0
train:
  on_nonfinite: propagate  # Skipping is a defence of its own, so it has a row of its own.
sweep:
  - &grid
    model: tiny_llama,tiny_qwen3
    fault.seed: range(4)
    fault.bit_pool: no_top_exponent,any
    fault.elements: 10,1%,10%  # For the paper's 10, 1,000 and 100,000.
    protection: none,qk_recompute,residual_guard,exponent_scaling,trainsdc
  - <<: *grid
    protection: none
    train.on_nonfinite: skip
  - <<: *grid  # More seeds for the rows that the claims compare.
    fault.seed: range(4,8)
    fault.elements: 10,10%
    protection: qk_recompute,residual_guard,exponent_scaling,trainsdc
