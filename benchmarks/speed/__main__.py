"""How fast one process trains and predicts, by itself and beside other programs."""

from benchmarks.harness import run_parts
from benchmarks.speed import beside_nequip, flops, foundation, kernels, launches, long_md, steps

PARTS = {
    "steps": steps.training_steps,
    "peak": flops.share_of_peak,
    "md": steps.md_steps,
    "launches": launches.count_launches,
    "kernels": kernels.fused_and_plain,
    "profile": kernels.profile,
    "nequip": beside_nequip.eager_steps,
    "nequip-compiled": beside_nequip.compiled_steps,
    "nequip-epoch": beside_nequip.epoch,
    "sevennet": foundation.sevennet,
    "mace": foundation.mace,
    "snap": long_md.beside_snap,
    "lammps": long_md.overheads,
    "student": long_md.student,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
