"""How speed and memory change with the number of ranks, frames and atoms."""

from benchmarks.harness import run_parts
from benchmarks.scaling import collectives, epochs, nequip_ddp, prepare, ranks, structures

PARTS = {
    "epochs": epochs.whole_epochs,
    "ranks": ranks.many_ranks,
    "collectives": collectives.beside_gloo,
    "nequip-ddp": nequip_ddp.beside_ddp,
    "prepare": prepare.prepare_data,
    "split-memory": structures.split_memory,
    "split-forces": structures.split_forces,
    "large-structure": structures.large_structure,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
