# A periodic material. Its stress or virial labels are learnt without being asked for.
output: runs/material
data:
  train: train.xyz
training: {batch_size: 4}     # more steps suit a few hundred small cells
