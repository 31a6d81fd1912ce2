"""The output of Gaussian."""
