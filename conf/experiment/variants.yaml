# @package _global_
# The forward characterization at a fifth of the rate, in another layer, and with a 1% budget.
fault:
  elements: 10%
sweep:
  - &usual
    model: tiny_llama,tiny_qwen3
    fault.module: q_proj,k_proj,v_proj,down_proj
    fault.bit_pool: no_top_exponent
    fault.seed: range(8)
  - {<<: *usual, fault.rate: 0.02}
  - {<<: *usual, fault.layer: 0}
  - {<<: *usual, fault.elements: 1%}
  - &any
    <<: *usual
    fault.module: q_proj,v_proj
    fault.bit_pool: any
  - {<<: *any, fault.rate: 0.02}
  - {<<: *any, fault.layer: 0}
  - {<<: *any, fault.elements: 1%}
