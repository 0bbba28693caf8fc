# @package _global_
# Twelve modules of the tiny Llama in both phases, and the two controls: one flipped bit, and dropped updates.
fault:
  bit_pool: no_top_exponent
  elements: 10%
sweep:
  - fault.module: input_norm,q_proj,k_proj,v_proj,q_rope,attn_logits,attn_weights,o_proj,attn_residual,up_proj,down_proj,block_output
    fault.phase: forward,backward
  - {fault.module: down_proj, fault.elements: 1, fault.bits: 1, fault.bit_pool: [0]}
  - {fault: drop}
