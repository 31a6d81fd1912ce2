# Continues from a saved model on new frames. The architecture and the cutoff come from that model.
output: runs/fine-tune
data:
  train: new.xyz
model:
  init_from: runs/material/model.safetensors
  freeze: []                  # with very few frames, try [layers.0, layers.1]
loss: {energy: 10.0, forces: 1.0, stress: 10.0}
optimizer: {name: muon, lr: 0.01}
training: {batch_size: 4, epochs: 30}
