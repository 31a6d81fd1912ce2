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
  units:
    energy: null
    length: null
    stress: null
  type_map: null
  train:
  - frames.xyz
  validation: 0.3
  test: []
  per_file: {}
  reference_energies: null
  cache: null
model:
  name: mace
  options:
    max_ell: 2
    correlation: 2
  cutoff: 3.5
  layers: 2
  l_max: 1
  features: 2
  parity: false
  radial_hidden:
  - 2
  radial_basis: 3
  kernels: auto
  zbl: false
  init_from: null
  freeze: []
loss:
  energy: 1.0
  forces: 1.0
  stress: 1.0
  kind: mse
  huber_delta: 0.01
optimizer:
  name: muon
  lr: 0.03
  weight_decay: 0.0
schedule:
  name: cosine
  warmup_steps: 20
  floor: 0.001
  factor: 0.5
  patience: 10
training:
  batch_size: 2
  max_edges: null
  epochs: 3
  patience: null
  ema_decay: 0.99
  clip_norm: 0.05
  checkpoint_every: '10m'
  keep_checkpoints: 3
  max_time: null
second_stage:
  start: null
  lr: null
  energy: null
  forces: null
  stress: null
logging:
  tensorboard: false
  wandb: null
cluster:
  timeout: '10m'
  interface: null
  time_margin: '2m'
