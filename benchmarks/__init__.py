"""Measurements of hvdtrain's speed, scaling and accuracy. README.md lists the commands."""
