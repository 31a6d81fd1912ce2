"""Running a saved model.

`calculator` is the ASE calculator, and `shared_atoms` lets several ranks calculate one structure with it. `lammps`
and `probes`, which are the report's trials of a model, both get their forces from that calculator.
"""
