# A small molecule from a few hundred frames. The files are acetylacetone's (Batatia et al., arXiv:2205.06643).
output: runs/molecule
data:
  train: train_300K.xyz
  validation: 0.05
  test: [test_MD_300K.xyz, test_MD_600K.xyz]
model:
  radial_basis: 5             # smoother functions of the distance, which few frames can pin down
loss: {energy: 20.0, forces: 1.0}
optimizer: {name: soap, lr: 0.05, weight_decay: 0.002}
training: {batch_size: 10, epochs: 110}
