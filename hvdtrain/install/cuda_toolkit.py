"""The CUDA compiler, headers and NCCL that a GPU build of Horovod needs, without a GPU or a system toolkit."""

import logging
import os
import re
import shlex
import shutil
from importlib import util
from pathlib import Path

import torch

from hvdtrain.install.build_tools import output_of, write_script
from hvdtrain.install.pip_calls import pip
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_COMPILER_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm")
_FIRST_CUDA_WITH_NVCC_ON_PYPI = 13


def nccl_switches() -> dict[str, str]:
    """Return the variables that make Horovod build with NCCL, for the GPU architectures that torch was built for."""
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
    """Return the variables that point the build at a toolkit and at NCCL. What is missing is put into `scratch`."""
    version = str(torch.version.cuda)
    home = _system_toolkit(version) or _toolkit_from_pypi(version, scratch)
    home = _in_usual_layout(home, scratch)
    return {
        "CUDA_HOME": str(home),
        "HOROVOD_CUDA_HOME": str(home),
        "HOROVOD_BUILD_CUDA_CC_LIST": _buildable_architectures(home, architectures),
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
        "HOROVOD_NCCL_HOME": os.environ.get("HOROVOD_NCCL_HOME") or str(_torchs_nccl(scratch)),
    }


def _torchs_nccl(scratch: Path) -> Path:
    """Return a folder with links to the NCCL that came with torch."""
    folders = _torchs_nvidia_folders("nccl")
    if not folders:
        raise InputError("This torch did not come with NCCL's headers. Point HOROVOD_NCCL_HOME at its NCCL.")
    _link_into(scratch / "nccl", folders)
    return scratch / "nccl"


def _buildable_architectures(home: Path, wanted: str) -> str:
    """Return those of `wanted` that the toolkit knows. One of torch's major version can be older than torch's GPUs."""
    nvcc = home / "bin" / "nvcc"
    known = re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))
    names = [name.strip() for name in wanted.split(",")]
    usable = [name for name in names if name in known]
    unknown = [name for name in names if name not in known]
    is_users_list = bool(os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"))
    if not usable or (unknown and is_users_list):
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
    """Return the folder of the system's toolkit, if there is one with the same major version."""
    cuda_home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{cuda_home}/bin" if cuda_home else None)
    if nvcc is None:
        return None
    release = re.search(r"release (\d+)", output_of(nvcc, "--version"))
    if release is None or release[1] != version.split(".")[0]:
        return None
    log.info("Using the CUDA compiler %s.", nvcc)
    return Path(nvcc).resolve().parents[1]


def _in_usual_layout(home: Path, scratch: Path) -> Path:
    """conda keeps a toolkit's headers and libraries only under `targets`, where Horovod's build does not look."""
    headers = sorted(home.glob("targets/*/include/cuda_runtime.h"))
    if not headers or (home / "include/cuda_runtime.h").exists():
        return home
    target = headers[0].parents[1]
    usual = scratch / "toolkit"
    (usual / "bin").mkdir(parents=True)
    (usual / "include").symlink_to(target / "include")
    (usual / "lib64").symlink_to(target / "lib")
    # nvcc finds its parts by the path under which it was called, so a link would not do.
    write_script(usual / "bin/nvcc", f'exec {shlex.quote(str(home / "bin/nvcc"))} "$@"')
    return usual


def _toolkit_from_pypi(version: str, scratch: Path) -> Path:
    """Make a toolkit from PyPI's compiler and torch's own CUDA libraries, and return its folder."""
    major = int(version.split(".")[0])
    if major < _FIRST_CUDA_WITH_NVCC_ON_PYPI:
        raise InputError(
            f"torch was built for CUDA {version}, whose compiler is not on PyPI. Load a CUDA {major} toolkit "
            "(`module load cuda`) or set CUDA_HOME, or build without NCCL by passing --cpu."
        )
    log.info("No CUDA %d toolkit was found, so its compiler is fetched from PyPI for this build.", major)
    requirements = [f"{package}=={version}.*" for package in _COMPILER_PACKAGES]
    pip("install", "--no-deps", "--target", str(scratch / "cuda"), *requirements)
    home = scratch / "cuda" / "nvidia" / f"cu{major}"
    _link_into(home, _torchs_nvidia_folders(f"cu{major}"))
    (home / "lib64").symlink_to("lib")
    return home


def _torchs_nvidia_folders(name: str) -> list[Path]:
    """Return the folders `nvidia/NAME` that torch's dependencies have installed."""
    package = util.find_spec("nvidia")
    if package is None:
        return []
    folders = [Path(root) / name for root in package.submodule_search_locations or []]
    return [folder for folder in folders if folder.is_dir()]


def _link_into(target: Path, sources: list[Path]) -> None:
    """Link the sources' files into `target`, and give libraries the unversioned names that linkers look for."""
    for source in sources:
        for file in filter(Path.is_file, source.rglob("*")):
            link = target / file.relative_to(source)
            link.parent.mkdir(parents=True, exist_ok=True)
            unversioned_link = link.with_name(re.sub(r"\.so\.[\d.]+$", ".so", link.name))
            for path in (link, unversioned_link):
                if not path.exists():
                    path.symlink_to(file)
