"""Runs one part in an empty folder: `python -m gpu_check.parts NAME[-VARIANT] DEVICE OUT`."""

import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from gpu_check.check import Check
from gpu_check.folders import WORK

if __name__ == "__main__":
    part, device, out = sys.argv[1:]
    folder = WORK / "runs" / part
    shutil.rmtree(folder, ignore_errors=True)  # an earlier run's folder would be taken as finished
    folder.mkdir(parents=True)
    os.chdir(folder)
    name, *variant = part.split("-")
    check = Check(device, Path(out))
    import_module(f"gpu_check.parts.{name}").run(check, *variant)
    sys.exit(1 if check.failed else 0)
