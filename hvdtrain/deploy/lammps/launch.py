"""`hvdtrain lammps MODEL INPUT`: starting `lmp` with the plugin, and with a model for an input that names none."""

import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.deploy.lammps.plugin import plugin_path, pypi_folder
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.runtime.errors import ExplainedError, InputError

SUPPLIED = "HVDTRAIN_SUPPLIED_MODEL"  # the variable through which the workers learn the command line's settings

_START = Path(__file__).with_name("start.lmp")
_PR_SET_PDEATHSIG = 1
_SOURCE_LINE = re.compile(r" \([^()]*\.(cpp|h):\d+\)$")


def run_input(
    path: Path, settings: Mapping[str, Any], lmp: Path | None, headers: Path | None, options: Sequence[str]
) -> None:
    """Run a LAMMPS input to its end. `settings` are those of `words.Settings`, and `options` are for `lmp`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give a LAMMPS input after the model.")
    program = _find_lmp(lmp)
    launch = detect_launch()
    variables = {"plugin": _quoted(plugin_path(headers)), "ranks": launch.size if launch else 1, "input": _quoted(path)}
    command = [str(program), "-nonbuf", "-in", str(_START), *options]
    for name, value in variables.items():
        command += ["-var", f"hvdtrain_{name}", str(value)]
    environment = os.environ | _libraries_for(program) | {SUPPLIED: json.dumps(settings)}
    status, error = _relay(command, environment)
    if error and re.search(r"Unknown command: (plugin|hvdtrain_supply)|PLUGIN", error):
        raise InputError(
            f"{program} did not load the pair style. It needs the PLUGIN package, which Debian's build lacks, and the "
            "version of the headers. Name another with --lmp, or its headers with --headers."
        )
    if error:
        raise InputError(f"LAMMPS stopped. {_SOURCE_LINE.sub('', error)}")
    if status:
        raise ExplainedError(f"{program} ended with status {status}. Its output or its log files say why.")


def _find_lmp(given: Path | None) -> Path:
    """Return the `lmp` that the user means, or else that of this Python, or else that on the path."""
    folder = pypi_folder()
    if given is None:
        candidates = [folder / "lmp" if folder else None, "lmp"]
    elif given.name.startswith("liblammps"):
        candidates = [given.parent / "lmp", given.parent.parent / "bin/lmp"]
    else:
        candidates = [given]
    for candidate in filter(None, candidates):
        found = shutil.which(candidate)
        if found:
            return Path(found)
    where = f" for {given}" if given else ""
    raise InputError(f'No `lmp` was found{where}. Run `pip install "hvdtrain[lammps]"`, or give its path with --lmp.')


def _libraries_for(program: Path) -> dict[str, str]:
    """Return the variable by which PyPI's `lmp` finds PyPI's MPICH. Its own script would stay between it and us."""
    if program.parent != pypi_folder():
        return {}
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    with suppress(importlib.metadata.PackageNotFoundError):  # a cluster's own MPICH may serve
        files = importlib.metadata.files("mpich") or []
        folders += {str(Path(file.locate()).parent) for file in files if file.name.startswith("libmpi.so")}
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def _quoted(path: Path) -> str:
    return f'"""{path}"""'


def _relay(command: list[str], environment: Mapping[str, str]) -> tuple[int, str | None]:
    """Run `lmp` and print its output. Return its exit status, and its error message if it failed with one."""
    error = None
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
        close_fds=False,  # MPI's launchers hand over an open socket
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # it must not outlive this process
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            sys.stdout.write(line)
            sys.stdout.flush()
            if line.startswith("ERROR"):
                error = line.strip()
    return process.returncode, error if process.returncode else None
