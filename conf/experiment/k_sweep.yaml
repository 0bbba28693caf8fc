# @package _global_
# Exponent scaling at nine values of k, against ten-element backward faults on every step.
defaults:
  - override /protection: exponent_scaling
fault:
  module: random
  layer: random
  phase: backward
  rank: random
  rate: 1.0
train:
  on_nonfinite: propagate
sweep:
  - &nine
    model: tiny_llama,tiny_qwen3
    fault.bit_pool: no_top_exponent,any
    protection.exponent_scaling.k: 0,3,5,7,9,11,13,15,20
    fault.seed: range(8)
  - <<: *nine  # Here most gradients have the top exponent bit set, with almost no headroom.
    fault.bit_pool: any
    protection.exponent_scaling.k: 120
