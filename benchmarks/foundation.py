"""Times SevenNet-0 and MACE beside their makers' code, on one thread each. Needs Linux, and `make peers` first.

HVDTRAIN_DATA=FOLDER python -m benchmarks.foundation [--parts sevennet-step sevennet-forces mace-step]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import ase.io
import numpy as np

from benchmarks.common import CUTOFF, MACE_PYTHON, REPOSITORY, data_file, sevennet_file
from benchmarks.release import spread
from benchmarks.release_turns import Job, take_turns
from hvdtrain.geometry.neighbours import find_pairs

WORKER = Path(__file__).with_name("foundation_worker.py")
TITLES = {
    "sevennet-step": "Step of SevenNet-0 on 4 MPtrj crystals, with stress",
    "sevennet-forces": "Force call of SevenNet-0 on 216 silicon atoms",
    "mace-step": "Step of MACE 128x0e+128x1o on 5 frames of 3BPA",
}
STEPS = 2  # in a turn


def contenders(part: str, scratch: Path) -> dict[str, list[Job]]:
    """The other program comes first."""

    def job(task: str, config: dict[str, Any], **more: Any) -> list[Job]:
        return [Job(REPOSITORY, config, task=task, worker=WORKER, **more)]

    config: dict[str, Any] = {"device": "cpu", "optimizer": {"name": "adam", "lr": 1e-4}}
    if part == "mace-step":
        config |= {"data": {"train": str(data_file("3bpa")), "validation": 0}, "training": {"batch_size": 5}}
        model = {"name": "mace", "cutoff": CUTOFF, "features": 128, "l_max": 1, "layers": 2, "radial_basis": 8}
        model["kernels"] = "fused"
        return {
            "mace_run_train": job("mace_step", config | {"model": model}, python=MACE_PYTHON),
            "hvdtrain, in MACE's form": job("step", config | {"model": model | {"radial_knots": None}}),
            "hvdtrain, with a spline": job("step", config | {"model": model}),
        }
    # Copies of four frames with the median number of pairs, so that the programs' orders do not matter.
    frames = ase.io.read(data_file("mptrj"), ":")
    by_pairs = sorted(frames, key=lambda f: len(find_pairs(f.positions, f.cell.array, f.pbc, CUTOFF).atoms))
    ase.io.write(scratch / "crystals.xyz", by_pairs[len(frames) // 2 :][:4] * 25)
    config |= {
        "data": {"train": [str(scratch / "crystals.xyz")], "validation": 0},
        "model": {"init_from": str(sevennet_file()), "kernels": "fused"},
        "loss": {"stress": 1.0},
        "training": {"batch_size": 4, "epochs": 10},
    }
    task = part.removeprefix("sevennet-")
    return {"sevenn": job(f"sevenn_{task}", config), "hvdtrain": job(task, config)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    print("| Measure | The other | hvdtrain | Ratio |\n|---|---|---|---|")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            (other, theirs), *ours = take_turns(contenders(part, Path(scratch)), STEPS, arguments.turns).items()
        for name, own in ours:
            before, after = (spread(1e3 * np.array(side["seconds"]), ",.0f", " ms") for side in (theirs, own))
            ratio = spread(np.divide(theirs["seconds"], own["seconds"]), ".1f", "×")
            print(f"| {TITLES[part]} | {other}: {before} | {name}: {after} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
