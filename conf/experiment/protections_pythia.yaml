# @package _global_
# Claims 8 to 10 on pretrained Pythia-70M.
defaults:
  - protections_smollm2
  - override /size: pythia
