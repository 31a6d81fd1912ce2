# Every section, at its defaults. docs/config.md has the few remaining keys.
output: runs/first            # the run folder; the same command resumes from it
seed: 0
dtype: float32                # or float64
device: auto                  # cpu, cuda, or GPU ids such as [2, 3]

data:
  train: [train.xyz]          # paths, globs or folders, in any supported format
  validation: 0.1             # a fraction of train, or files; 0 for none
  test: []                    # evaluated once, at the end
  keys: {}                    # only for unusual names, as in {energy: corrected_energy}
  units: {}                   # only if not eV and Å, as in {energy: kcal/mol, stress: GPa}
  per_file: {}                # keys, units or a head for some files, as in {"r2scan/*.xyz": {head: r2scan}}
  keep_unconverged: false     # true keeps steps whose SCF cycle did not converge
  skip_unreadable: false      # true goes on without files that cannot be read
  reference_energies: null    # {H: -13.6, ...} or a file; else isolated atoms in train, or a fit
  cache: null                 # where prepared data is kept; all nodes must see it

model:
  name: nequip                # mace, or package.module:factory
  cutoff: 5.0                 # Å
  layers: 4
  l_max: 2                    # 1 is faster, 3 is more accurate
  features: 32                # fastest as a multiple of 16
  parity: false
  radial_hidden: [64, 64]
  radial_knots: 64            # of the radial functions' spline; null evaluates their network for every pair
  self_connections: 4         # matrices that each element mixes; null is one for each feature, as in nequip
  kernels: auto               # fused or torch
  zbl: false                  # a fixed repulsion at short range
  init_from: null             # a model to fine-tune, which changes the default of optimizer.lr
  init_head: null             # its head to start from, if it has several
  freeze: []

replay:
  files: []                   # frames that keep a fine-tuned model from forgetting; they need no labels
  frames: 500                 # how many are taken
  batch_size: 4               # how many join each step
  weight: 1.0

loss:
  energy: 1.0                 # per atom
  forces: 1.0
  stress: 0.0
  kind: mse                   # mae or huber

optimizer:
  name: adam                  # adamw, muon or soap
  lr: 0.03
  relative: false             # true scales each tensor's rate by its size
  weight_decay: 0.0

schedule:
  name: cosine                # plateau or constant
  warmup_steps: 20

second_stage:
  start: null                 # an epoch or a fraction; then also lr, energy, forces and stress

training:
  batch_size: 10              # frames per step, over all ranks
  max_edges: null             # lowers memory without changing the result
  epochs: 100
  patience: null              # end after this many epochs without a better loss
  ema_decay: 0.99
  clip_norm: 0.05
  checkpoint_every: 10m       # a duration, or a number of steps
  max_time: null              # save and stop after this long

logging:
  tensorboard: false
  wandb: null                 # a project's name

cluster:
  timeout: 10m                # for a rank that is late, frozen or cut off
  interface: null             # such as ib0
