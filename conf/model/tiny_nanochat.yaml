# A stock NanoChat of about the tiny Llama's size.
name: tiny_nanochat
family: nanochat
config:
  num_hidden_layers: 3
  hidden_size: 64
  intermediate_size: 256
  num_attention_heads: 4
  vocab_size: 256
