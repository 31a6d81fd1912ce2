"""Training sets in the layouts of other fitting programs."""
