# An epoch of M in nequip-train, with stress and a moving average, and without validation.
# beside_nequip.py adds the keys `file`, `elements` and `device`.
run: [train]
data:
  _target_: nequip.data.datamodule.ASEDataModule
  seed: 0
  train_file_path: ${file}
  val_file_path: ${file}
  transforms:
    - {_target_: nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper, model_type_names: "${elements}"}
    - {_target_: nequip.data.transforms.NeighborListTransform, r_max: 5.0}
  train_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 4, shuffle: true}  # on each rank
  val_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 4}
trainer:
  _target_: lightning.Trainer
  accelerator: ${device}
  devices: 2
  strategy: {_target_: nequip.train.SimpleDDPStrategy}
  max_epochs: 1
  limit_val_batches: 0
  logger: false
  enable_progress_bar: false
  callbacks: [{_target_: benchmarks.speed.beside_nequip.epoch_timer}]
training_module:
  _target_: nequip.train.EMALightningModule
  loss: {_target_: nequip.train.EnergyForceStressLoss}
  val_metrics: {_target_: nequip.train.EnergyForceStressMetrics}
  optimizer: {_target_: torch.optim.Adam, lr: 0.01}
  model:
    _target_: nequip.model.NequIPGNNModel
    seed: 0
    model_dtype: float32
    type_names: ${elements}
    r_max: 5.0
    num_layers: 4
    l_max: 2
    parity: false
    num_features: 32
    radial_mlp_depth: 2
    radial_mlp_width: 64
    avg_num_neighbors: 36.0
    per_type_energy_scales: 1.0
    per_type_energy_shifts: -6.0
