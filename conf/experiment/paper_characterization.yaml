# @package _global_
# The paper's characterization at its own size: every module in both phases, with both controls.
defaults:
  - /size: paper
  - override /data: paper_mix
fault:
  rate: 0.01
sweep:
  - &smollm2
    model: smollm2_135m
    data.tokenizer: HuggingFaceTB/SmolLM2-135M
    train.eager_layers: '[10,20]'  # Those of paper_characterization and paper_variants, which share a baseline.
    fault.layer: 20
    fault.module: input_norm,q_proj,k_proj,v_proj,q_rope,k_rope,attn_logits,attn_weights,attn_context,o_proj,attn_residual,post_attn_norm,gate_proj,up_proj,mlp_act,mlp_product,down_proj,block_output
    fault.phase: forward,backward
    fault.seed: range(8)
  - &nanochat
    <<: *smollm2
    model: nanochat_124m
    data.tokenizer: openai-community/gpt2
    train.checkpoint_step: 955
    train.steps: 953
    train.eager_layers: '[5,10]'
    fault.layer: 5
    fault.module: input_norm,q_proj,k_proj,v_proj,q_norm,k_norm,q_rope,k_rope,attn_logits,attn_weights,attn_context,o_proj,attn_residual,post_attn_norm,up_proj,mlp_act,down_proj,block_output
  - <<: [&control {fault.module: down_proj, fault.phase: forward, fault.elements: 1, fault.bits: 1, fault.bit_pool: [0]}, *smollm2]
  - <<: [*control, *nanochat]
  - <<: [&dropped {fault: drop, fault.module: down_proj, fault.phase: forward}, *smollm2]
  - <<: [*dropped, *nanochat]
