# @package _global_
# For `trainsdc select-k -m`: k along the published checkpoints of Pythia-1B, with the paper's batch.
defaults:
  - override /model: pretrained
model:
  path: EleutherAI/pythia-1b
train:
  checkpoint_step: 0
  ranks: 6
  microbatches: 8
  batch_size: 1
  seq_len: 1024
  precision: fp32  # bf16's rounding multiplies the perplexity of a small Pythia, and has the same exponents.
sweep:
  - model.revision: step1000,step4000,step16000,step32000,step48000,step64000,step78000,step79000,step96000,step112000,step128000,step143000
