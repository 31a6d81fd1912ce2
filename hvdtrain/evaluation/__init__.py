"""The errors of a model on frames: one system for training, `hvdtrain evaluate` and the report."""
