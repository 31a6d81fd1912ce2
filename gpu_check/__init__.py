"""Checks and times hvdtrain on a GPU node that has no network. docs/gpu.md explains the use."""
