# Continues from another model on new frames. The architecture and the cutoff come from that model, and the learning
# rate has a default for fine-tuning. docs/fine-tuning.md explains the rest.
output: runs/fine-tune
data:
  train: new.xyz
model:
  init_from: runs/material/model.safetensors    # or another package's file, such as checkpoint_sevennet_0.pth
replay:
  files: []                   # frames like the model's original ones, so that it does not forget them
