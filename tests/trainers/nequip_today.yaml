run: [train, test]
cutoff: 3.5
type_names: [Cu, Au]

data:
  _target_: nequip.data.datamodule.ASEDataModule
  seed: 2
  split_dataset: {file_path: "???", train: 9, val: 5, test: 1}
  transforms:
    - {_target_: nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper, model_type_names: "${type_names}"}
    - {_target_: nequip.data.transforms.NeighborListTransform, r_max: "${cutoff}"}
  train_dataloader: {batch_size: 4, shuffle: true}
  val_dataloader: {batch_size: 4}
  test_dataloader: {batch_size: 4}

trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  max_epochs: "???"
  gradient_clip_val: 0.5
  enable_progress_bar: false
  logger: false
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: checkpoints
      monitor: val0_epoch/weighted_sum
      save_last: true
    - {_target_: tests.trainers.callbacks.for_package, name: lightning.pytorch}

training_module:
  _target_: nequip.train.EMALightningModule
  ema_decay: 0.9
  loss:
    _target_: nequip.train.EnergyForceStressLoss
    per_atom_energy: true
    coeffs: {total_energy: 1.0, forces: 1.0, stress: 10.0}
  val_metrics:
    _target_: nequip.train.EnergyForceStressMetrics
    coeffs: {total_energy_rmse: 1.0, forces_rmse: 1.0}
  train_metrics: ${training_module.val_metrics}
  test_metrics: ${training_module.val_metrics}
  optimizer: {_target_: torch.optim.Adam, lr: 0.02}
  lr_scheduler:
    scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0, threshold: 0.5}
    monitor: val0_epoch/weighted_sum
    interval: epoch
    frequency: 1
  model:
    _target_: nequip.model.NequIPGNNModel
    seed: 1
    model_dtype: float64
    type_names: ${type_names}
    r_max: ${cutoff}
    num_layers: 2
    l_max: 1
    parity: false
    num_features: 4
    radial_mlp_width: 8
    avg_num_neighbors: 12.0
    per_type_energy_scales: 1.0
    per_type_energy_shifts: 0.0
