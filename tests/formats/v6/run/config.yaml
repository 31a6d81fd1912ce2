# Written by hvdtrain: the config of this run, with defaults filled in.
output: run
seed: 0
dtype: float64
device: cpu
data:
  keys:
    energy: null
    forces: null
    stress: null
    virial: null
    weight: null
    charge: null
    spin: null
  units:
    energy: null
    length: null
    forces: null
    stress: null
  type_map: null
  train:
  - frames.xyz
  validation: 0.3
  split_seed: 0
  test: []
  per_file: {}
  config_type_weights: {}
  use_head_key: true
  use_charge_and_spin: true
  keep_unconverged: false
  skip_unreadable: false
  reference_energies: null
  cache: null
model:
  name: nequip
  preset: balanced
  options: {}
  cutoff: 3.5
  layers: 3
  l_max: 2
  features: 2
  parity: false
  radial_hidden:
  - 2
  radial_basis: 6
  radial_knots: 8
  self_connections: 4
  products: 2
  first_l_max: null
  radial_decay: true
  kernels: torch
  zbl: false
  repulsive_core: true
  init_from: null
  init_head: null
  freeze: []
replay:
  files: []
  frames: 500
  batch_size: 4
  weight: 0.1
  head: null
loss:
  energy: 300.0
  forces: 1.0
  stress: 1.0
  kind: huber
  huber_delta: 0.29
optimizer:
  name: soap
  lr: 0.035
  relative: false
  weight_decay: 0.002
  ridge: 0.0
  betas: null
  refresh_every: 10
  largest_step: 1.0
  blocks: 64
schedule:
  name: cosine
  warmup_steps: 1
  floor: 0.001
  first_energy_weight: 0.0067
  factor: 0.5
  patience: 10
training:
  batch_size: 2
  max_edges: null
  split_above: null
  epochs: 3
  budget: null
  patience: null
  ema_decay: 0.998
  clip_norm: 0.05
  checkpoint_every: '10m'
  keep_checkpoints: 3
  max_time: null
second_stage:
  energy: null
  forces: null
  stress: null
  start: null
  lr: null
logging:
  tensorboard: false
  wandb: null
cluster:
  timeout: '10m'
  interface: null
  time_margin: '2m'
