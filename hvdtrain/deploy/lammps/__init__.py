"""Running a LAMMPS input with a model's forces.

`driver` takes commands one at a time from `script`, screens them with `refusals`, and passes them to LAMMPS through
`library`, which `loading` finds. At each step LAMMPS calls `forces`, which asks the model's calculator.
"""
