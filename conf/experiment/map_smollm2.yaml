# @package _global_
# For `trainsdc screen`: the map of pretrained SmolLM2-135M.
defaults:
  - map_pretrained
model:
  path: HuggingFaceTB/SmolLM2-135M
