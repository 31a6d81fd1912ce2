# Continues from another model on new frames. The architecture and the cutoff come from that model, and the learning
# rate has a default for fine-tuning. docs/fine-tuning.md explains the rest, and how to keep a model from forgetting.
output: runs/fine-tune
data:
  train: new.xyz
model:
  init_from: runs/material/model.safetensors    # or another package's file, such as checkpoint_sevennet_0.pth
