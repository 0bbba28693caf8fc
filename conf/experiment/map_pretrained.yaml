# @package _global_
# For `trainsdc screen`: the map of the pretrained model in model.path, with steps that are sized for a CPU.
defaults:
  - map
  - override /model: pretrained
train:
  checkpoint_step: 20  # So that Adam's moments are past their start.
  steps: 10
  warmup_steps: 5
  ranks: 3
  batch_size: 1
  seq_len: 32
screen:
  snapshots: 1
