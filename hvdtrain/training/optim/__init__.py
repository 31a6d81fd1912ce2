"""The update of the weights: clipping, the optimizers, their schedule and the moving average."""
