"""The formats that are read through ASE."""
