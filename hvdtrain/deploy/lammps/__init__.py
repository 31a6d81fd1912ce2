"""The pair style for LAMMPS.

`plugin` builds the C++ in `cpp/`, which runs inside `lmp` and starts a `worker` process for each rank. The two talk
through `channel`. `words` reads the input's commands, and `pair_style` runs the models. `launch` is `hvdtrain lammps`.
"""
