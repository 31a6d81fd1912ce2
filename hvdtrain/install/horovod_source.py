"""Horovod's source package, with the changes that no setting can make."""

import shutil
import tarfile
from pathlib import Path

import torch

from hvdtrain.install.pip_calls import pip
from hvdtrain.runtime.errors import ExplainedError

HOROVOD = "horovod==0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_PATCHES = Path(__file__).with_name("patches")
DIRECT_COLLECTIVES = _PATCHES / "direct_collectives.h"


def patches(nccl: bool) -> list[Path]:
    """Return the patch files for this kind of build. Each begins with its reason."""
    names = ["use-the-chosen-interface", "trust-in-gloo", "listen-on-loopback"]
    names += ["sleep-while-idle", "call-directly", "watch-the-connections"]
    if nccl:
        names.append("open-the-driver")
    else:
        names.append("leave-cuda-out")
        if torch.version.hip:
            names.append("leave-rocm-out")
    return [_PATCHES / f"{name}.patch" for name in names]


def fetch(scratch: Path, nccl: bool) -> Path:
    """Download the source into `scratch`, patch it, and return its folder."""
    # pip runs the package's setup.py while it downloads, so it is pip that must check the hash.
    requirement = scratch / "horovod.txt"
    requirement.write_text(f"{HOROVOD} --hash=sha256:{SHA256}\n")
    options = ["--no-build-isolation", "--no-deps", "--no-binary", "horovod", "--require-hashes"]
    pip("download", *options, "-d", str(scratch), "-r", str(requirement))
    archive = next(scratch.glob("horovod-*.tar.gz"))
    with tarfile.open(archive) as package:
        package.extraction_filter = getattr(tarfile, "data_filter", None)  # it came in Python 3.11.4
        package.extractall(scratch)
    source = scratch / archive.name.removesuffix(".tar.gz")
    for patch in patches(nccl):
        _apply(patch, source)
    shutil.copy(DIRECT_COLLECTIVES, source / "horovod" / "common")
    return source


def _apply(patch: Path, source: Path) -> None:
    import patch_ng

    changes = patch_ng.fromfile(str(patch))
    if not changes or not changes.apply(root=str(source)):
        raise ExplainedError(f"{patch} does not fit Horovod's source. Install hvdtrain again.")
