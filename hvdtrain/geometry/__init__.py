"""Atoms in space: their neighbours, the graph that a model sees, and a structure's division among ranks."""
