"""One contender of `benchmarks.splitting`: splitting_worker.py forces FOLDER. It takes turns as release_worker does."""

import json
import sys
from pathlib import Path

import numpy as np
from ase.build import bulk

import hvdtrain
from benchmarks.release_worker import turns

folder = Path(sys.argv[2])
settings = json.loads((folder / "config.yaml").read_text())
atoms = bulk("Si", cubic=True).repeat(settings["cells"])
atoms.calc = hvdtrain.Calculator(settings["model"], "cpu", "fused", distributed=True)
velocities = np.random.RandomState(0).normal(0, 0.003, atoms.positions.shape)  # Å a step, as in 1 fs at 300 K
for _ in turns(folder, idle=0):
    atoms.positions += velocities
    atoms.get_forces()
