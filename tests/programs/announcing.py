"""The command line on a slow disk, announcing a phase: announcing.py PHASE COUNT ARGUMENTS..."""

import os
import sys
import time
from pathlib import Path

from hvdtrain.cli import main
from hvdtrain.data.store import building, joining
from hvdtrain.runtime import files
from hvdtrain.training import scoring, step
from hvdtrain.training.folder import checkpoints, writer

PHASES = {
    "preparation": [(building, "parse_slice"), (building, "join_into_store")],
    "training": [(step.Stepper, "step")],
    "validation": [(scoring.Scorer, "record")],
    "saving": [(checkpoints.Checkpoints, "save"), (writer.RunWriter, "write_model")],
}
phase, left = sys.argv[1], int(sys.argv[2])


def slowed(function, announce):
    def wrapper(*arguments):
        global left
        if announce and os.environ["HOROVOD_RANK"] == "0" and (left := left - 1) == 0:
            Path("now").touch()
        if left <= 0:
            time.sleep(0.03)  # widens the phase, so that the kill lands inside it
        return function(*arguments)

    return wrapper


for owner, name in PHASES[phase]:
    setattr(owner, name, slowed(getattr(owner, name), announce=True))
files.flush_to_disk = joining.flush_to_disk = slowed(files.flush_to_disk, announce=False)
sys.exit(main(sys.argv[3:]))
