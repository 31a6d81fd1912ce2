# Only `output` and `data.train` are required. Paths start at the working directory.
# Any key can be set on the command line too: hvdtrain config.yaml training.epochs=50
output: run               # the same command resumes from here

data:
  train: train.xyz        # synthetic Cu-Au frames, labelled with ASE's EMT; a path, glob or list
  test: test.xyz          # evaluated once, at the end

model:                    # NequIP; leave this section out for a larger, more accurate one
  layers: 3
  l_max: 1
  features: 16

training:
  epochs: 40              # or, in its place, the time that you have: budget: 30m
