# @package _global_
# With model=pretrained: Pythia-70M in the runs of size/smollm2.
defaults:
  - smollm2
model:
  path: EleutherAI/pythia-70m
train:
  precision: fp32  # bf16's rounding multiplies this model's perplexity.
  lr: 1.0e-5
fault:
  layer: 4
