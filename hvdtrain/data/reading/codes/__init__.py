"""Readers for the output of DFT codes."""
