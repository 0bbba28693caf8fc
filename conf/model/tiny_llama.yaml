# A stock Llama that trains on one CPU core.
name: tiny_llama
family: llama
config:
  num_hidden_layers: 3
  hidden_size: 64
  intermediate_size: 192
  num_attention_heads: 4
  vocab_size: 256
