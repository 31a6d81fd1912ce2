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
import subprocess
import sysconfig
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

import torch

from hvdtrain.install import build_tools, cuda_toolkit, horovod_source
from hvdtrain.install.build_tools import write_script
from hvdtrain.install.horovod_source import HOROVOD
from hvdtrain.install.pip_calls import pip, pip_command
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically
from hvdtrain.runtime.progress import Progress

log = logging.getLogger(__name__)

_REQUIRED_PACKAGES = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml", "setuptools", "wheel")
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
    """Install Horovod from a cached wheel, and build that if need be. With `nccl` None, NCCL follows torch's CUDA."""
    if nccl is None:
        nccl = torch.version.cuda is not None
    switches = _switches(nccl, mpi)
    log.info("Horovod with Gloo%s%s.", ", NCCL" if nccl else "", ", MPI" if mpi else "")
    folder = cache_folder("horovod") / _build_name(switches, nccl, mpi)
    with explained_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        whole_wheels = [wheel for wheel in folder.glob("*.whl") if zipfile.is_zipfile(wheel)]
        if whole_wheels and not rebuild:
            _install_required_packages()
            wheel = whole_wheels[0]
        else:
            compiler = build_tools.compiler_command()  # a refusal comes before anything is installed
            _install_required_packages()
            wheel = _build(folder, compiler, switches, nccl)
        log.info("Installing %s", wheel)
        pip("install", "--no-deps", "--force-reinstall", str(wheel))


def _switches(nccl: bool, mpi: bool) -> dict[str, str]:
    """Return the environment variables that tell Horovod's build what to include."""
    switches = dict(_SWITCHES)
    switches["HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    if nccl:
        switches |= cuda_toolkit.nccl_switches()
    return switches


def _build_name(switches: dict[str, str], nccl: bool, mpi: bool) -> str:
    """Return the name of a build's folder in the cache, which differs whenever a wheel could not be reused."""
    patches = [patch.read_text() for patch in [*horovod_source.patches(nccl), horovod_source.DIRECT_COLLECTIVES]]
    mpi_identity = build_tools.mpi_identity() if mpi else False
    choices = [switches, patches, mpi_identity]
    facts = [horovod_source.SHA256, _COMPILER_FLAGS, choices, torch.version.git_version, platform.libc_ver()]
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]
    return f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest}"


def _build(folder: Path, compiler: list[str], switches: dict[str, str], nccl: bool) -> Path:
    """Build a wheel, put it into `folder` and return its path."""
    log_file = folder / "build.log"
    log.info("Building %s for torch %s, which takes a few minutes. Log: %s", HOROVOD, torch.__version__, log_file)
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch_name:
        scratch = Path(scratch_name)
        environment = _build_environment(scratch, compiler, switches, nccl)
        source = horovod_source.fetch(scratch, nccl)
        options = ["--no-build-isolation", "--no-deps", "--no-cache-dir"]
        _run_build([*pip_command(), "wheel", "-v", *options, "-w", str(scratch), str(source)], environment, log_file)
        wheel = next(scratch.glob("horovod-*.whl"))
        write_atomically(folder / wheel.name, wheel.read_bytes())
    return folder / wheel.name


def _build_environment(scratch: Path, compiler: list[str], switches: dict[str, str], nccl: bool) -> dict[str, str]:
    """Return the environment of the build. The scripts and tools that it names are put into `scratch`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    environment |= switches
    # CXX, unlike a compiler launcher, is not replaced when Horovod finds ccache.
    environment["CXX"] = str(write_script(scratch / "c++", f'exec {shlex.join(compiler)} "$@" {_COMPILER_FLAGS}'))
    environment["HOROVOD_CMAKE"] = build_tools.cmake_path(scratch)
    environment["MAKEFLAGS"] = _make_flags(environment.get("MAKEFLAGS", ""))
    if nccl:
        # nvcc picks its own standard, and cannot parse headers that were preprocessed for another.
        host_compiler = write_script(scratch / "g++", f'exec {shlex.join(compiler)} "$@"')
        environment |= cuda_toolkit.toolkit_environment(scratch, switches["HOROVOD_BUILD_CUDA_CC_LIST"])
        environment["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -ccbin {host_compiler}"
    return environment


def _make_flags(inherited: str) -> str:
    """Return make's flag for the user's number of jobs, or else for one job on each core.

    A calling make exports empty flags, on which Horovod would start 8 jobs.
    """
    if match := re.search(r"(?:-j|--jobs=)\s*(\d+)", inherited):
        return f"-j{match[1]}"
    return f"-j{min(len(usable_cores()), _MOST_JOBS)}"


def _run_build(command: list[str], environment: dict[str, str], log_file: Path) -> None:
    """Run the build with its output in `log_file`, show its progress, and quote its errors if it fails."""
    started = time.monotonic()
    percent = 0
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
            if match := re.match(r"\s*\[\s*(\d+)%\]", line):
                progress.advance(max(0, int(match[1]) - percent))
                percent = max(percent, int(match[1]))
    if build.returncode:
        lines = log_file.read_text().splitlines()
        errors = [line for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)]
        excerpt = errors[:8] or lines[-8:]
        raise ExplainedError("\n".join([f"Horovod did not build. The whole log is {log_file}.", *excerpt]))
    log.info("Built in %.0f s.", time.monotonic() - started)


def _install_required_packages() -> None:
    missing = [name for name in _REQUIRED_PACKAGES if not list(metadata.distributions(name=name))]
    if missing:
        pip("install", *missing)
