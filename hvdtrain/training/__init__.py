"""Training a potential.

`run.Run` is a whole run. It gets a `setup.Setup` from `new_run` or from `resumed_run`, and hands it to `loop.Loop`,
which goes through the epochs. `step.Stepper` takes one step, `optim` updates the weights, and `folder` writes the
results. No code here asks for its rank: every decision rests on values that are the same on all ranks.
"""
