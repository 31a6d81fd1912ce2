"""The reference models, the real data, and watching a job's memory."""

import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

CUTOFF = 5.0
_BOTH = {"layers": 4, "features": 32, "radial_hidden": [64, 64], "radial_basis": 8}
MODELS = {"S": _BOTH | {"l_max": 1, "parity": True}, "M": _BOTH | {"l_max": 2, "parity": False}}
AS_NEQUIP = {"radial_knots": None, "self_connections": None}  # the form that is proven equal to nequip's
REPOSITORY = Path(__file__).parents[1]
MACE_PYTHON = REPOSITORY / ".venv-mace/bin/python"
_FILES = {
    "3bpa": "3bpa/train_300K.xyz",
    "acac": "acac/train_300K.xyz",
    "acac at 300 K": "acac/test_MD_300K.xyz",
    "acac at 600 K": "acac/test_MD_600K.xyz",
    "mptrj": "materials/mptrj-random-1k.xyz",
    "tial": "materials/TiAl_tutorial.xyz",
}


def data_file(name: str) -> Path:
    path = Path(os.environ.get("HVDTRAIN_DATA", "."), _FILES[name]).absolute()
    if not path.is_file():
        sys.exit(f"{path} does not exist. Set HVDTRAIN_DATA to the folder that holds {_FILES[name]}.")
    return path


def frame_texts(name: str) -> list[str]:
    """Splits copy the text, so that no label passes through another writer."""
    lines, frames, start = data_file(name).read_text().splitlines(keepends=True), [], 0
    while start < len(lines):
        frames.append("".join(lines[start : (start := start + int(lines[start]) + 2)]))
    return frames


def errors(model: Any, file: Path | str, head: str | None = None) -> dict[str, Any]:
    """Of a SavedModel, as `hvdtrain evaluate --json` gives them."""
    from hvdtrain.evaluation import evaluate_files
    from hvdtrain.runtime.ranks import SingleProcess

    return evaluate_files.evaluate(
        model, evaluate_files.settings_for(model, [str(file)], []), SingleProcess(), None, head
    )


def sevennet_file() -> Path:
    package = importlib.util.find_spec("sevenn")
    if package is None or package.origin is None:
        sys.exit("The package sevenn, which holds SevenNet-0, is not installed. Run `make peers`.")
    return Path(package.origin).parent / "pretrained_potentials/SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"


def horovodrun(ranks: int) -> list[object]:
    """What goes before a command to run it on that many ranks."""
    return [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", ranks]


def launcher(ranks: int) -> list[object]:
    """As `horovodrun`, but one process runs without it."""
    return horovodrun(ranks) if ranks > 1 else []


def run_job(command: Sequence[object], folder: Path, threads: int = 1) -> tuple[str, int]:
    """The job's output, and the largest peak resident memory of any of its processes, in bytes."""
    root = str(REPOSITORY)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "PYTHONPATH": root}
    peak = 0
    with (folder / "log").open("w") as log:
        job = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while job.poll() is None:
            peak = max([peak, *(memory(process, "VmHWM") for process in (job, *job.children(recursive=True)))])
            time.sleep(1)
    output = (folder / "log").read_text()
    if job.returncode:
        sys.exit(output)
    return output, peak


def memory(process: psutil.Process, field: str) -> int:
    """A field of Linux's /proc/PID/status, in bytes."""
    try:
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split(f"{field}:")[1].split()[0])
    except (OSError, IndexError):
        return 0
