# A stock GPT-2 of about the tiny Llama's size.
name: tiny_gpt2
family: gpt2
config:
  n_layer: 3
  n_embd: 64
  n_head: 4
  bos_token_id: 0
  eos_token_id: 0
  vocab_size: 256
