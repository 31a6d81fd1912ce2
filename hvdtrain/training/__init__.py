"""The loop, the step, optimizers and checkpoints. Nothing here asks for its rank."""
