# @package _global_
# A short forward sweep on pretrained SmolLM2-135M at layer 20, sized for a CPU. Its envelope is weak.
defaults:
  - override /model: pretrained
model:
  path: HuggingFaceTB/SmolLM2-135M
train:
  checkpoint_step: 0
  steps: 8
  warmup_steps: 2
  clean_runs: 3
  ranks: 3
  batch_size: 1
  eval_sequences: 4
fault:
  layer: 20
  bit_pool: no_top_exponent
  elements: 10%
  rate: 0.25
sweep:
  - fault.module: q_proj,k_proj,v_proj,down_proj
  - {fault: drop}
