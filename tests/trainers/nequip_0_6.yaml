root: results
run_name: test
seed: 1
dataset_seed: 2
append: true
default_dtype: float64
model_dtype: float64

r_max: 3.5
num_layers: 2
l_max: 1
parity: false
num_features: 4
invariant_layers: 1
invariant_neurons: 8
avg_num_neighbors: auto

dataset: ase
chemical_symbols: [Cu, Au]
n_train: 9
n_val: 5
batch_size: 4
validation_batch_size: 4

learning_rate: 0.02
use_ema: true
ema_decay: 0.9
max_gradient_norm: 0.5
lr_scheduler_name: ReduceLROnPlateau
lr_scheduler_patience: 0
lr_scheduler_threshold: 0.5
early_stopping_upper_bounds: {cumulative_wall: 1.0e+9}
loss_coeffs:
  forces: [1, PerSpeciesL1Loss]
  total_energy: [1, PerAtomMSELoss]
  stress: 10
metrics_components:
  - [forces, rmse]
  - [forces, mae, {PerSpecies: true}]
  - [total_energy, mae, {PerAtom: true}]
end_of_epoch_callbacks: [tests.trainers.nequip_0_6.record_epoch]
