# @package _global_
# The residual guard's threshold: recall on forward faults, and false alarms, at each alpha.
defaults:
  - override /protection: residual_guard
fault:
  module: random
  layer: random
  rank: random
  rate: 1.0
  bit_pool: no_top_exponent
  elements: 1%
sweep:
  - protection.residual_guard.alpha: 1,1.5,2,2.5,3
    fault.seed: range(2)
