# @package _global_
# With model=pretrained: SmolLM2-135M in runs that a CPU can afford a thousand of.
model:
  path: HuggingFaceTB/SmolLM2-135M
train:
  seed: 1  # Not 0, since fault.seed begins with it.
  precision: bf16
  mode: packed
  checkpoint_step: 10
  steps: 10
  warmup_steps: 5
  total_steps: 100  # So that a longer run shares the checkpoint.
  final_lr_ratio: 1.0
  ranks: 3
  batch_size: 1
  seq_len: 32
  clean_runs: 2  # The claims compare absolute values, and the controls stand in for the envelope.
  eval_sequences: 4
fault:
  layer: 20
  elements: 3125  # The paper's 100,000, for a microbatch of 32 tokens and not 1,024.
  rate: 0.5
  seed: ${train.seed}0  # Each training seed has faults of its own.
shortcuts: false  # Writing a snapshot takes longer than the few steps that it saves.
