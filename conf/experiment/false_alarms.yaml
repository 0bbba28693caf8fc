# @package _global_
# For `trainsdc false-alarms -m`: the residual guard on 400 clean steps after its 300 of calibration.
defaults:
  - override /protection: residual_guard
train:
  steps: 400
  total_steps: 1000  # The learning rate is still on its cosine throughout.
sweep:
  - train.seed: range(5)
