output: runs/first
data:
  train: train.xyz
