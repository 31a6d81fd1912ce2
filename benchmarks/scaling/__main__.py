"""How speed and memory change with the number of ranks, frames and atoms."""

from benchmarks.harness import run_parts
from benchmarks.scaling import epochs, prepare, steps, structures

PARTS = {
    "epochs": epochs.whole_epochs,
    "steps": steps.single_steps,
    "prepare": prepare.prepare_data,
    "split-memory": structures.split_memory,
    "split-forces": structures.split_forces,
    "large-structure": structures.large_structure,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
