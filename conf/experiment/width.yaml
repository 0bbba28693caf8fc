# @package _global_
# Claims 1 and 2 on Llamas of four widths that are trained from scratch.
defaults:
  - /size: short
train:
  mode: packed
fault:
  bit_pool: no_top_exponent
  elements: 10%
  rate: 0.25
  seed: ${train.seed}0
sweep:  # The rate falls as the width grows, so that an update moves each layer's output by as much.
  - <<:
      - &faults {fault.seed: "${train.seed}0,${train.seed}1", fault.module: "q_proj,k_proj,v_proj,down_proj"}
      - &w64 {train.seed: "range(1,11)", model.name: tiny_llama_64}
  - <<:
      - *faults
      - &w128 {<<: *w64, model.name: tiny_llama_128, model.config.hidden_size: 128, model.config.intermediate_size: 384, model.config.num_attention_heads: 8, train.lr: 1.5e-3}
  - <<:
      - *faults
      - &w256 {<<: *w64, model.name: tiny_llama_256, model.config.hidden_size: 256, model.config.intermediate_size: 768, model.config.num_attention_heads: 16, train.lr: 7.5e-4}
  - <<:
      - *faults
      - &w512 {<<: *w64, model.name: tiny_llama_512, model.config.hidden_size: 512, model.config.intermediate_size: 1536, model.config.num_attention_heads: 32, train.lr: 3.75e-4}
  - {<<: *w64, fault: drop}
  - {<<: *w128, fault: drop}
  - {<<: *w256, fault: drop}
  - {<<: *w512, fault: drop}
  - <<: [&bit {fault.module: down_proj, fault.elements: 1, fault.bits: 1, fault.bit_pool: [0]}, *w64]
  - <<: [*bit, *w128]
  - <<: [*bit, *w256]
  - <<: [*bit, *w512]
