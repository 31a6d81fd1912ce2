# The usual keys at their defaults. Remove a line's first "# " to change it. docs/config.md has every key, and
# docs/training.md the defaults that follow the data: the loss's weights, the weight decay and the batch size.
output: runs/first              # the run folder; the same command resumes from it
# seed: 0
# dtype: float32                # or float64
# device: auto                  # cpu, cuda, or GPU ids such as [2, 3]

data:
  train: [train.xyz]            # paths, globs or folders, in any supported format
#   validation: 0.1             # a fraction of train, or files; 0 for none
#   test: []                    # evaluated once, at the end
#   keys: {}                    # only for unusual names, as in {energy: corrected_energy}
#   units: {}                   # only if not eV and Å, as in {energy: kcal/mol, stress: GPa}
#   per_file: {}                # keys, units, a weight or a head for some files, as in {"r2scan/*.xyz": {head: r2scan}}
#   config_type_weights: {}     # as in {surface: 5}
#   keep_unconverged: false     # true keeps steps whose SCF cycle did not converge
#   skip_unreadable: false      # true goes on without files that cannot be read
#   reference_energies: null    # {H: -13.6, ...} or a file; else isolated atoms in train, or a fit
#   cache: null                 # where prepared data is kept; all nodes must see it

model:
#   name: nequip                # mace, or package.module:factory
#   preset: balanced            # fast or accurate; the keys below override it
#   cutoff: 5.0                 # Å
#   layers: 3
#   l_max: 2                    # 1 is faster, 3 is more accurate
#   features: 32                # fastest as a multiple of 16; or one for each degree, as in [128, 64, 32]
#   init_from: null             # a model to fine-tune
#   freeze: []

replay:
#   files: []                   # frames that keep a fine-tuned model from forgetting; they need no labels

loss:
#   kind: huber                 # mse or mae

optimizer:
#   name: soap                  # adam, adamw or muon

schedule:
#   name: cosine                # plateau or constant

second_stage:
#   start: null                 # an epoch or a fraction; then also lr, energy, forces and stress

training:
#   batch_size: auto            # frames per step, over all ranks; auto grows with the data
#   epochs: 100
#   budget: null                # a duration such as 30m, which sets the epochs
#   max_edges: null             # lowers memory without changing the result; a large batch sets it
#   patience: null              # end after this many epochs without a better loss
#   checkpoint_every: 10m       # a duration, or a number of steps
#   max_time: null              # save and stop after this long

logging:
#   tensorboard: false
#   wandb: null                 # a project's name

cluster:
#   timeout: 10m                # for a rank that is late, frozen or cut off
#   interface: null             # such as ib0
