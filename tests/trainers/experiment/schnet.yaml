# @package _global_
defaults:
  - md17
  - override /data: custom
  - override /logger: csv
  - override /model/representation: schnet
  - _self_

seed: 1
print_config: false
run: {experiment: test, id: test}
globals: {cutoff: 3.5, lr: 0.01}
trainer: {accelerator: cpu, precision: 64, gradient_clip_val: 0.5, enable_progress_bar: false}
callbacks:
  recorder: {_target_: tests.trainers.callbacks.for_package, name: pytorch_lightning}
data:
  batch_size: 4
  num_train: 9
  num_val: 5
  num_workers: 0
  property_units: {energy: eV, forces: eV/Ang}
  transforms:
    - {_target_: schnetpack.transform.RemoveOffsets, property: energy, remove_mean: true}
    - {_target_: schnetpack.transform.MatScipyNeighborList, cutoff: "${globals.cutoff}"}
    - {_target_: schnetpack.transform.CastTo64}
model:
  representation: {n_atom_basis: 8, n_interactions: 2}
