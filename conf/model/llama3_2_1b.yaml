# The shape of Llama-3.2-1B, with random weights.
name: llama3_2_1b
family: llama
config:
  num_hidden_layers: 16
  hidden_size: 2048
  intermediate_size: 8192
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 64
  vocab_size: 128256
  tie_word_embeddings: true
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 131072
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000.0
    factor: 32.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
