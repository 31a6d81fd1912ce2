"""Adds a sample of today's formats: python -m tests.programs.store_sample tests/formats/vN [KEY=VALUE...]"""

import json
import os
import shutil
import sys
from pathlib import Path

import ase.io

import hvdtrain
from tests import harness

folder = Path(sys.argv[1])
folder.mkdir()
shutil.copy(folder.parent / "v1/frames.xyz", folder)
os.chdir(folder)
config = {
    "dtype": "float64",
    "device": "cpu",
    "data": {"train": "frames.xyz", "validation": 0.3},
    "model": {"cutoff": 3.5, "layers": 3, "features": 2, "radial_hidden": [2], "radial_knots": 8, "kernels": "torch"},
    "loss": {"stress": 1},
    "optimizer": {"name": "soap"},
    "training": {"batch_size": 2, "epochs": 3},
}
hvdtrain.train(config | {"output": "unbroken"}, sys.argv[2:])
for _ in range(4):
    hvdtrain.train(config | {"output": "run"}, [*sys.argv[2:], "training.max_time=0.001s"])

atoms = ase.io.read("frames.xyz", 0)
atoms.calc = hvdtrain.Calculator("run", "cpu", "torch")
losses = [record["loss"] for record in harness.records(Path("unbroken"))]
expected = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces().tolist(), "losses": losses}
Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
shutil.rmtree("unbroken")
for spare in (Path("run/.lock"), *sorted(Path("run/checkpoints").iterdir())[:-1]):
    spare.unlink()
Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("'0.001s'", "null"))
