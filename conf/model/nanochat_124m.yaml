# An approximation of NanoChat-GPT-124M, whose shape the paper does not give, with random weights.
name: nanochat_124m
family: nanochat
config:
  num_hidden_layers: 12
  hidden_size: 768
  intermediate_size: 3072
  num_attention_heads: 6
  vocab_size: 50304
  tie_word_embeddings: true
