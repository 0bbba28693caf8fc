# @package _global_
# Your own weights: model.path= a hub id or a folder.
model:
  name: pretrained
train:
  lr: 5.0e-5  # The tiny models' rate would undo the pretraining.
