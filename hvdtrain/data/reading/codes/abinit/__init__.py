"""The output of ABINIT."""
