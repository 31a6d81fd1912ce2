"""Building Horovod's source package for the installed torch.

Horovod 0.28.1 compiles as C++14 and torch's headers need a newer standard. Raising it for the torch target
alone fails at link time, because the bundled Gloo must match. So a compiler wrapper raises it for all.
"""

import hashlib
import json
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

import torch

from hvdtrain.install import cuda_toolkit, horovod_source
from hvdtrain.install.horovod_source import HOROVOD
from hvdtrain.install.pip_calls import pip, pip_command
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically
from hvdtrain.runtime.progress import Progress

log = logging.getLogger(__name__)

_NEEDS = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml", "setuptools", "wheel")
_COMPILER_FLAGS = "-std=c++20 -g0 -w -include cstdint"
_SWITCHES = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled libraries' older minimum
}
_MOST_JOBS = 8  # each compiler takes nearly 2 GB, and login nodes are shared


def install_horovod(nccl: bool | None, mpi: bool, rebuild: bool) -> None:
    """With `nccl` None, NCCL is built in if torch has CUDA."""
    nccl = torch.version.cuda is not None if nccl is None else nccl
    switches = _SWITCHES | {"HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1"}
    switches |= cuda_toolkit.nccl_switches() if nccl else {}
    log.info("Horovod with Gloo%s%s.", ", NCCL" * nccl, ", MPI" * mpi)
    patches = [patch.read_text() for patch in horovod_source.patches(nccl)]
    folder = cache_folder("horovod") / _build_name(switches, patches, mpi and _mpi_identity())
    with explained_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        wheel = next(filter(zipfile.is_zipfile, folder.glob("*.whl")), None)
        compiler = _compiler() if rebuild or wheel is None else None
        if missing := [name for name in _NEEDS if not _is_installed(name)]:
            pip("install", *missing)
        if compiler is not None:
            wheel = _build(folder, compiler, switches)
        log.info("Installing %s", wheel)
        pip("install", "--no-deps", "--force-reinstall", str(wheel))


def _build_name(*choices: object) -> str:
    """Differs whenever a wheel could not be reused."""
    facts = [horovod_source.SHA256, _COMPILER_FLAGS, choices, torch.version.git_version, platform.libc_ver()]
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]
    return f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest}"


def _mpi_identity() -> str:
    if (wrapper := shutil.which("mpicxx")) is None:
        raise InputError("--mpi needs mpicxx, which was not found. Load an MPI module, or install libopenmpi-dev.")
    return subprocess.run([wrapper, "-show"], capture_output=True, text=True).stdout


def _compiler() -> list[str]:
    cure = (
        "Install g++ 10 or later and make (`apt install g++ make`, `dnf install gcc-c++ make`, or "
        "`module load gcc`), or point CXX at one."
    )
    command = shlex.split(os.environ.get("CXX") or shutil.which("g++") or "c++")
    if (found := shutil.which(command[0])) is None:
        raise InputError(f"Building Horovod needs a C++ compiler, and {command[0]} was not found. {cure}")
    if shutil.which("make") is None:
        raise InputError(f"Building Horovod needs make, which was not found. {cure}")
    command[0] = found
    trial = subprocess.run(
        [*command, "-std=c++20", "-fsyntax-only", "-xc++", "-"],
        input=b"#include <concepts>\n",
        capture_output=True,
    )
    if trial.returncode:
        raise InputError(f"Building Horovod needs C++20, which {found} cannot compile. {cure}")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise InputError("Building Horovod needs Python's headers. Install python3-dev or python3-devel.")
    return command


def _build(folder: Path, compiler: list[str], switches: dict[str, str]) -> Path:
    log_file = folder / "build.log"
    log.info("Building %s for torch %s, which takes a few minutes. Log: %s", HOROVOD, torch.__version__, log_file)
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch_name:
        scratch = Path(scratch_name)
        # CXX, unlike a compiler launcher, is not replaced when Horovod finds ccache.
        wrapper = _script(scratch / "c++", f'exec {shlex.join(compiler)} "$@" {_COMPILER_FLAGS}')
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
        environment |= switches | {"CXX": str(wrapper), "HOROVOD_CMAKE": _cmake(scratch)}
        if nccl := "HOROVOD_GPU_OPERATIONS" in switches:
            # nvcc picks its own standard, and cannot parse headers that were preprocessed for another.
            host_compiler = _script(scratch / "g++", f'exec {shlex.join(compiler)} "$@"')
            environment |= cuda_toolkit.toolkit_environment(scratch, switches["HOROVOD_BUILD_CUDA_CC_LIST"])
            environment["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -ccbin {host_compiler}"
        environment["MAKEFLAGS"] = _make_flags(environment.get("MAKEFLAGS", ""))
        source = horovod_source.fetch(scratch, nccl)
        options = ["--no-build-isolation", "--no-deps", "--no-cache-dir"]
        _run_build([*pip_command(), "wheel", "-v", *options, "-w", str(scratch), str(source)], environment, log_file)
        built = next(scratch.glob("horovod-*.whl"))
        write_atomically(folder / built.name, built.read_bytes())
    return folder / built.name


def _make_flags(inherited: str) -> str:
    """Keeps a job count that the user chose. A calling make exports empty flags, on which Horovod starts 8 jobs."""
    chosen = re.search(r"(?:-j|--jobs=)\s*(\d+)", inherited)
    return f"-j{chosen[1] if chosen else min(len(usable_cores()), _MOST_JOBS)}"


def _run_build(command: list[str], environment: dict[str, str], log_file: Path) -> None:
    started, percent = time.monotonic(), 0
    with (
        log_file.open("w", buffering=1) as record,
        Progress("Compiling Horovod", 100) as progress,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as build,
    ):
        for line in build.stdout or ():
            record.write(line)
            if mark := re.match(r"\s*\[\s*(\d+)%\]", line):
                progress.advance(max(0, int(mark[1]) - percent))
                percent = max(percent, int(mark[1]))
    if build.returncode:
        lines = log_file.read_text().splitlines()
        errors = [line for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)]
        raise ExplainedError(
            "\n".join([f"Horovod did not build. The whole log is {log_file}.", *(errors[:8] or lines[-8:])])
        )
    log.info("Built in %.0f s.", time.monotonic() - started)


def _cmake(scratch: Path) -> str:
    if found := shutil.which("cmake"):
        version = re.search(
            r"(\d+)\.(\d+)", subprocess.run([found, "--version"], capture_output=True, text=True).stdout
        )
        if version and (int(version[1]), int(version[2])) >= (3, 18):
            return found
    log.info("CMake 3.18 or later was not found, so it is fetched from PyPI for this build.")
    pip("install", "--target", str(scratch / "cmake"), "cmake")
    return str(scratch / "cmake" / "cmake" / "data" / "bin" / "cmake")


def _script(path: Path, line: str) -> Path:
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def _is_installed(name: str) -> bool:
    return next(iter(metadata.distributions(name=name)), None) is not None
