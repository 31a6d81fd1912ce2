"""Running a LAMMPS input with a model's forces."""
