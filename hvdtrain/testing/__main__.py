"""Runs a script as `compare_ranks` does, with its weights recorded: python -m hvdtrain.testing SCRIPT [ARGUMENT]..."""

import runpy
import sys
from pathlib import Path

from hvdtrain.testing.recording import record_every_step

if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    record_every_step()
    runpy.run_path(sys.argv[0], run_name="__main__")
