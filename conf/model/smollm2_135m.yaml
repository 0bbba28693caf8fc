# The shape of SmolLM2-135M, with random weights.
name: smollm2_135m
family: llama
config:
  num_hidden_layers: 30
  hidden_size: 576
  intermediate_size: 1536
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: 64
  vocab_size: 49152
  tie_word_embeddings: true
  rms_norm_eps: 1.0e-5
  initializer_range: 0.041666666666666664
  max_position_embeddings: 8192
  rope_parameters: {rope_type: default, rope_theta: 100000.0}
