"""The CUDA compiler, headers and NCCL that a GPU build of Horovod needs, without a GPU or a system toolkit."""

import logging
import os
import re
import shutil
import subprocess
from importlib import util
from pathlib import Path

import torch

from hvdtrain.install.pip_calls import pip
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_COMPILER_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm")
_FIRST_CUDA_WITH_NVCC_ON_PYPI = 13


def nccl_switches() -> dict[str, str]:
    if torch.version.hip:
        raise InputError(
            "--nccl is for NVIDIA GPUs, and this torch is built for ROCm. Leave the flag out, and gradients will "
            "travel through host memory."
        )
    if torch.version.cuda is None:
        raise InputError(f"--nccl needs a CUDA build of torch, and {torch.__version__} is none. Install one first.")
    # The public get_arch_list is empty on a node without a GPU.
    architectures = dict.fromkeys(re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or ""))
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",  # so that Horovod and torch use one copy
        "HOROVOD_BUILD_CUDA_CC_LIST": os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST") or ",".join(architectures),
    }


def toolkit_environment(scratch: Path, architectures: str) -> dict[str, str]:
    """Variables that point the build at a toolkit and at NCCL. Whatever is missing is put into `scratch`."""
    version = str(torch.version.cuda)
    home = _system_toolkit(version) or _toolkit_from_pypi(version, scratch)
    environment = {"CUDA_HOME": str(home), "HOROVOD_CUDA_HOME": str(home)}
    environment["HOROVOD_BUILD_CUDA_CC_LIST"] = buildable_architectures(home, architectures)
    environment["PATH"] = f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    if chosen := os.environ.get("HOROVOD_NCCL_HOME"):
        return environment | {"HOROVOD_NCCL_HOME": chosen}
    if not (folders := _torchs_nvidia_folders("nccl")):
        raise InputError("This torch did not come with NCCL's headers. Point HOROVOD_NCCL_HOME at its NCCL.")
    _link_into(scratch / "nccl", folders)
    return environment | {"HOROVOD_NCCL_HOME": str(scratch / "nccl")}


def buildable_architectures(home: Path, wanted: str) -> str:
    """Those of `wanted` that the toolkit knows. A compiler of torch's major version can be older than torch's GPUs."""
    nvcc = home / "bin" / "nvcc"
    known = re.findall(r"sm_(\d+)", subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout)
    names = [name.strip() for name in wanted.split(",")]
    usable, unknown = ([name for name in names if (name in known) == kept] for kept in (True, False))
    if not usable or (unknown and os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST")):
        raise InputError(
            f"{nvcc} cannot compile for the GPU architectures {','.join(unknown)}. Load a newer CUDA toolkit, or set "
            f"HOROVOD_BUILD_CUDA_CC_LIST to some of those that it lists: {','.join(known) or 'none'}."
        )
    if unknown:  # Horovod adds PTX for the newest one
        log.warning(
            "%s cannot compile for the GPU architectures %s, so Horovod is built for %s. On a newer GPU, the driver "
            "compiles Horovod's kernels when they are first used.",
            nvcc,
            ",".join(unknown),
            ",".join(usable),
        )
    return ",".join(usable)


def _system_toolkit(version: str) -> Path | None:
    folder = os.environ.get("CUDA_HOME")
    if nvcc := shutil.which("nvcc", path=f"{folder}/bin" if folder else None):
        found = re.search(r"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
        if found and found[1] == version.split(".")[0]:
            log.info("Using the CUDA compiler %s.", nvcc)
            return Path(nvcc).resolve().parents[1]
    return None


def _toolkit_from_pypi(version: str, scratch: Path) -> Path:
    major = int(version.split(".")[0])
    if major < _FIRST_CUDA_WITH_NVCC_ON_PYPI:
        raise InputError(
            f"torch was built for CUDA {version}, whose compiler is not on PyPI. Load a CUDA {major} toolkit "
            "(`module load cuda`) or set CUDA_HOME, or build without NCCL by passing --cpu."
        )
    log.info("No CUDA %d toolkit was found, so its compiler is fetched from PyPI for this build.", major)
    pip("install", "--no-deps", "--target", str(scratch / "cuda"), *(f"{n}=={version}.*" for n in _COMPILER_PACKAGES))
    home = scratch / "cuda" / "nvidia" / f"cu{major}"
    _link_into(home, _torchs_nvidia_folders(f"cu{major}"))
    (home / "lib64").symlink_to("lib")
    return home


def _torchs_nvidia_folders(name: str) -> list[Path]:
    spec = util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return [folder for root in roots if (folder := Path(root) / name).is_dir()]


def _link_into(target: Path, sources: list[Path]) -> None:
    """Link the sources' files into `target`, and give libraries the unversioned names that linkers look for."""
    for source in sources:
        for file in filter(Path.is_file, source.rglob("*")):
            link = target / file.relative_to(source)
            link.parent.mkdir(parents=True, exist_ok=True)
            for name in (link.name, re.sub(r"\.so\.[\d.]+$", ".so", link.name)):
                if not link.with_name(name).exists():
                    link.with_name(name).symlink_to(file)
