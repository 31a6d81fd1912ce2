"""Finding the programs that a build of Horovod needs: a C++ compiler, CMake and, if it is wanted, MPI."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from hvdtrain.install.pip_calls import pip
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_OLDEST_CMAKE = (3, 18)
_HOW_TO_GET_A_COMPILER = (
    "Install g++ 10 or later and make (`apt install g++ make`, `dnf install gcc-c++ make`, or "
    "`module load gcc`), or point CXX at one."
)


def output_of(*command: str | Path) -> str:
    """Run a program and return what it prints, whether or not it succeeds."""
    return subprocess.run(command, capture_output=True, text=True).stdout


def compiler_command() -> list[str]:
    """Return the command of a C++20 compiler. Refuse if there is none, or if make or Python's headers are missing."""
    name, *options = shlex.split(os.environ.get("CXX") or shutil.which("g++") or "c++")
    compiler = shutil.which(name)
    if compiler is None:
        raise InputError(f"Building Horovod needs a C++ compiler, and {name} was not found. {_HOW_TO_GET_A_COMPILER}")
    if shutil.which("make") is None:
        raise InputError(f"Building Horovod needs make, which was not found. {_HOW_TO_GET_A_COMPILER}")
    command = [compiler, *options]
    trial = subprocess.run(
        [*command, "-std=c++20", "-fsyntax-only", "-xc++", "-"],
        input=b"#include <concepts>\n",
        capture_output=True,
    )
    if trial.returncode:
        raise InputError(f"Building Horovod needs C++20, which {compiler} cannot compile. {_HOW_TO_GET_A_COMPILER}")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise InputError("Building Horovod needs Python's headers. Install python3-dev or python3-devel.")
    return command


def cmake_path(scratch: Path) -> str:
    """Return the system's CMake if it is new enough, and otherwise one that is fetched into `scratch`."""
    cmake = shutil.which("cmake")
    if cmake is not None:
        version = re.search(r"(\d+)\.(\d+)", output_of(cmake, "--version"))
        if version and (int(version[1]), int(version[2])) >= _OLDEST_CMAKE:
            return cmake
    log.info("CMake 3.18 or later was not found, so it is fetched from PyPI for this build.")
    pip("install", "--target", str(scratch / "cmake"), "cmake")
    return str(scratch / "cmake" / "cmake" / "data" / "bin" / "cmake")


def mpi_identity() -> str:
    """Return the flags of MPI's compiler wrapper, which tell one installation of MPI from another."""
    wrapper = shutil.which("mpicxx")
    if wrapper is None:
        raise InputError("--mpi needs mpicxx, which was not found. Load an MPI module, or install libopenmpi-dev.")
    return output_of(wrapper, "-show")


def write_script(path: Path, line: str) -> Path:
    """Write a shell script of one line, and return its path."""
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path
