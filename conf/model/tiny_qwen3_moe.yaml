# A stock Qwen3-MoE of about the tiny Llama's size.
name: tiny_qwen3_moe
family: qwen3_moe
config:
  num_hidden_layers: 3
  hidden_size: 64
  moe_intermediate_size: 96
  num_experts: 4
  num_experts_per_tok: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 256
