# @package _global_
# Claims 1, 2, 3, 5 and 6 on pretrained Pythia-70M. docs/findings/reproduction.md has the design.
defaults:
  - /size: pythia
  - override /model: pretrained
fault:
  bit_pool: no_top_exponent
sweep:
  - &main
    train.seed: range(1,11)
    fault.seed: ${train.seed}0,${train.seed}1
    fault.module: input_norm,q_proj,k_proj,v_proj,o_proj,up_proj,down_proj,block_output
  - {<<: &once {train.seed: "range(1,11)"}, fault: drop}
  - {<<: *once, fault.module: down_proj, fault.elements: 1, fault.bits: 1, fault.bit_pool: [0]}
  - &variant
    <<: *main
    fault.seed: ${train.seed}0,${train.seed}1,${train.seed}2
    fault.module: q_proj,k_proj,v_proj,down_proj
    fault.rate: 0.1
  - {<<: *variant, fault.rate: 0.5, fault.layer: 2}
  - {<<: *variant, fault.rate: 0.5, fault.elements: 1%}
  - <<: *main  # Sparse, since dense backward faults swamp the gradient in any module.
    fault.seed: ${train.seed}0
    fault.phase: forward,backward
    fault.elements: 30
  - <<: *once
    protection: exponent_scaling
    protection.exponent_scaling.k: 0,3,6,9,12,15,18,21,24
    fault.module: random
    fault.layer: random
    fault.rank: random
    fault.phase: backward
    fault.elements: 10
    fault.rate: 1.0
    train.on_nonfinite: propagate
