# A small molecule from a few hundred frames. The files are acetylacetone's (Batatia et al., arXiv:2205.06643).
output: runs/molecule
data:
  train: train_300K.xyz
  test: [test_MD_300K.xyz, test_MD_600K.xyz]
training: {budget: 5m}
