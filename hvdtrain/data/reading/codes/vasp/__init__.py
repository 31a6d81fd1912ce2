"""The output of VASP."""
