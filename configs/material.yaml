# A periodic material with stress or virial labels.
output: runs/material
data:
  train: train.xyz
model:
  cutoff: 5.0
  layers: 3
  zbl: true
loss: {energy: 10.0, forces: 1.0, stress: 10.0}
optimizer: {name: muon, lr: 0.03}
training: {batch_size: 4, epochs: 100}
