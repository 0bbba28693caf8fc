# @package _global_
# Every module in both phases, with both controls. The modules that the claims compare get more seeds.
fault:
  bit_pool: no_top_exponent
  elements: 10%  # The paper's 100,000 are 17% of SmolLM2's Q. Its rate, 1% of 814 steps, is about as many faults.
sweep:
  - &claimed
    model: tiny_llama,tiny_qwen3
    fault.module: input_norm,q_proj,k_proj,v_proj,o_proj,up_proj,down_proj,block_output
    fault.phase: forward,backward
    fault.seed: range(8)
  - <<: *claimed
    fault.module: q_rope,k_rope,attn_logits,attn_weights,attn_context,attn_residual,post_attn_norm,gate_proj,mlp_act,mlp_product
    fault.seed: range(2)
  - <<: *claimed
    model: tiny_qwen3
    fault.module: q_norm,k_norm
    fault.seed: range(2)
  - <<: *claimed
    fault.module: q_proj,k_proj,v_proj,down_proj
    fault.bit_pool: any
  - <<: *claimed
    fault.module: down_proj
    fault.phase: forward
    fault.elements: 1
    fault.bits: 1
    fault.bit_pool: [0]
  - {<<: *claimed, fault: drop, fault.module: down_proj, fault.phase: forward}
