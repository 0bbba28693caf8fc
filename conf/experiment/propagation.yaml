# @package _global_
# For `trainsdc trace -m`: one forward fault in each of the modules that the claims compare.
fault:
  elements: 10%
sweep:
  - model: tiny_llama,tiny_qwen3
    fault.module: q_proj,k_proj,v_proj,up_proj,down_proj
    fault.bit_pool: no_top_exponent,any
    fault.seed: range(8)
