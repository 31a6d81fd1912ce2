"""Training sets in HDF5 files."""
