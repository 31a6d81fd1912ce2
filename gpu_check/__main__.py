"""Check and time hvdtrain on this machine's GPU, without a network."""

import argparse
import os
import signal
import sys
from pathlib import Path

from gpu_check.folders import BUNDLE, MANIFEST, PYTHON, REPORT, ROOT, VENV, WORK
from gpu_check.report import Report
from gpu_check.runner import run_parts

# Each precision has a part of its own, because compiling its Triton kernels may take minutes.
PARTS = ("environment", "horovod", "kernels-float32", "kernels-float64", "resume", "calculator", "speed", "profile")
LIMIT = 510.0  # seconds


def offline_environment() -> dict[str, str]:
    """pip sees the bundle and nothing else, whatever the image has configured."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    return (
        {"HVDTRAIN_CACHE": str(WORK / "cache")}
        | inherited
        | {
            "PATH": f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_FIND_LINKS": BUNDLE.as_uri(),  # pip would split a path at its spaces
            "PIP_NO_INDEX": "1",
            "PYTHONPATH": str(ROOT),
            "PYTHONPYCACHEPREFIX": str(WORK / "bytecode"),  # imports would otherwise write into the image's packages
            "PYTHONUNBUFFERED": "1",  # so that a part that is killed has a whole log
        }
    )


def command(part: str, device: str, out: Path) -> list[str]:
    python = sys.executable if part == "environment" else str(PYTHON)
    return [python, "-m", "gpu_check.parts", part, device, str(out)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=REPORT, help="the report's folder")
    parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for each part")
    arguments = parser.parse_args()
    if not MANIFEST.exists():
        parser.error(f"{BUNDLE} is missing. Run `make gpu-bundle` where there is a network, and copy it here.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a part is in its own group, and would live on
    out = arguments.out.resolve()
    # Any part may be the first on this machine, and the environment takes seconds once it is there.
    commands = {part: command(part, arguments.device, out) for part in ("environment", *arguments.part)}
    report = Report(PARTS, WORK / "outcomes", out)
    try:
        return run_parts(commands, offline_environment(), report, arguments.device, arguments.limit)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
