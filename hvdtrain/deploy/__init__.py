"""Running a saved model.

`predictor` holds a model that is ready for force calls. `calculator` gives it to ASE, and `shared_atoms` lets several
ranks calculate one structure there. `lammps` gives it to LAMMPS. `probes` are the report's trials of a model.
"""
