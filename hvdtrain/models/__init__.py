"""Architectures, forces and stress around any network, and model files."""
