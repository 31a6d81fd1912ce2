# A periodic material with stress or virial labels.
output: runs/material
data:
  train: train.xyz
model:
  cutoff: 5.0
  layers: 3
  radial_basis: 5             # suits a few hundred frames; raise it with more
  zbl: true
loss: {energy: 10.0, forces: 1.0, stress: 10.0}
optimizer: {name: muon, lr: 0.01, weight_decay: 0.02}
training: {batch_size: 4, epochs: 100}
