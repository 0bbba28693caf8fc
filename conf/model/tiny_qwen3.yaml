# A stock Qwen3 of the same size, with Q/K norms and grouped heads.
name: tiny_qwen3
family: qwen3
config:
  num_hidden_layers: 3
  hidden_size: 64
  intermediate_size: 192
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
  vocab_size: 256
