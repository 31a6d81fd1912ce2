"""How speed and memory change with the number of ranks, frames and atoms."""
