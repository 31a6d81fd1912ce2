# Only `output` and `data.train` are required. Paths start at the working directory.
# Any key can be set on the command line too: hvdtrain config.yaml training.epochs=50
output: run               # the same command resumes from here

data:
  train: train.xyz        # synthetic Cu-Au frames, labelled with ASE's EMT; a path, glob or list
  validation: 0.1         # a fraction of train, or files
  test: test.xyz          # evaluated once, at the end

model:                    # NequIP; leave this section out for a larger, more accurate one
  cutoff: 5.0             # Å
  layers: 3
  l_max: 1
  features: 16

loss:                     # weights of the squared errors
  energy: 10.0            # per atom
  forces: 1.0
  stress: 100.0           # 0 if your frames have no stress or virial

optimizer:
  lr: 0.02

training:
  batch_size: 10          # frames per step over all ranks, so any rank count gives the same model
  epochs: 40
