# @package _global_
# Claims 8 to 10 on pretrained SmolLM2-135M. docs/findings/reproduction.md has the design.
defaults:
  - /size: smollm2
  - override /model: pretrained
train:
  mode: null  # The residual guard needs the ranks apart.
  on_nonfinite: propagate
fault:
  module: random
  layer: random
  phase: random
  rank: random
  rate: 1.0
  bit_pool: no_top_exponent
protection:
  residual_guard: {alpha: 2.5, window: 20, calibration_steps: 30, validation_steps: 1}  # The paper's alpha.
sweep:
  - train.seed: range(1,11)
    fault.elements: 10,3125
    protection: none,qk_recompute,residual_guard,exponent_scaling,trainsdc
