"""The data and the models that several parts use."""

import os
import sys
from collections.abc import Sequence
from importlib import util
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk

import hvdtrain
from benchmarks.harness import Config, Options

CUTOFF = 5.0
_SHAPE = {"layers": 4, "features": 32, "radial_hidden": [64, 64], "radial_basis": 8}
MODELS = {"S": _SHAPE | {"l_max": 1, "parity": True}, "M": _SHAPE | {"l_max": 2, "parity": False}}
AS_NEQUIP = {"radial_knots": None, "self_connections": None}  # the form that is proven equal to nequip's
FORMS = {"default form": {}, "nequip's form": AS_NEQUIP}
ENDLESS = 10_000  # epochs, for a run that is ended from outside

ACAC = "acac/train_300K.xyz"
ACAC_TESTS = {"300 K": "acac/test_MD_300K.xyz", "600 K": "acac/test_MD_600K.xyz"}
BPA = "3bpa/train_300K.xyz"
MPTRJ = "materials/mptrj-random-1k.xyz"
TIAL = "materials/TiAl_tutorial.xyz"
_QUICK_FRAMES = 24


def real_path(name: str) -> Path:
    path = Path(os.environ.get("HVDTRAIN_DATA", "."), name).absolute()
    if not path.exists():
        sys.exit(f"{path} does not exist. Set HVDTRAIN_DATA to the folder from which {name} can be reached.")
    return path


def frame_texts(name: str, options: Options) -> list[str]:
    """Return the text of each frame of an XYZ file. Splits copy it, so that no label passes through another writer."""
    lines = real_path(name).read_text().splitlines(keepends=True)
    frames = []
    start = 0
    while start < len(lines):
        end = start + int(lines[start]) + 2
        frames.append("".join(lines[start:end]))
        start = end
    return options.size(frames, quick=sorted(frames, key=len)[:_QUICK_FRAMES])


def write_frames(path: Path, texts: Sequence[str]) -> Path:
    path.write_text("".join(texts))
    return path


def data_file(name: str, options: Options) -> Path:
    """Return the path of a real XYZ file, or with --quick that of a file with its smallest frames."""
    if not options.quick:
        return real_path(name)
    return write_frames(options.folder / Path(name).name, frame_texts(name, options))


def mlearn_file(element: str, split: str, options: Options) -> Path:
    return real_path(f"../benchmarks/mlearn/{element}_{options.size(split, quick='test')}.xyz.xz")


def mlearn_silicon(options: Options) -> Path:
    return mlearn_file("Si", "train", options)


def aspirin_file(split: str, options: Options, frames: int | None = None) -> Path:
    """Return the path of rMD17's aspirin, or of a file with its first frames."""
    file = real_path(f"../benchmarks/rmd17/rmd17_aspirin_{split}_01.npz")
    frames = options.size(frames, quick=10)
    if frames is None:
        return file
    arrays = {key: values if key == "nuclear_charges" else values[:frames] for key, values in np.load(file).items()}
    np.savez(options.folder / file.name, **arrays)
    return options.folder / file.name


def nbmotaw(options: Options) -> Path:
    return real_path("../benchmarks/nbmotaw") / options.size("train", quick="test/W_Test.json.gz")


def sevennet_file() -> Path:
    package = util.find_spec("sevenn")
    if package is None:
        sys.exit("The package sevenn, which holds SevenNet-0, is not installed. Run `make peers`.")
    return Path(package.origin).parent / "pretrained_potentials/SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"


def model_m(data: Path, batch_size: int, options: Options, epochs: int = ENDLESS, **form: Any) -> Config:
    """Return a config that trains M with Adam and no validation. Only MPtrj has stress in its loss."""
    stress_weight = 1.0 if data.name == Path(MPTRJ).name else 0.0
    return {
        "device": options.device,
        "data": {"train": data, "validation": 0},
        "model": MODELS["M"] | {"preset": None, "cutoff": CUTOFF, "kernels": "fused"} | form,
        "loss": {"kind": "mse", "energy": 1.0, "stress": stress_weight},
        "optimizer": {"name": "adam", "lr": 0.01, "weight_decay": 0.0},
        "training": {"batch_size": batch_size, "epochs": epochs},
    }


def silicon(cells: int | Sequence[int], seed: int = 0) -> Atoms:
    """Return a rattled crystal with 8 atoms in each cell. Its synthetic labels are those of weak springs."""
    atoms = bulk("Si", cubic=True).repeat(cells)
    shifts = np.random.RandomState(seed).normal(0, 0.05, (len(atoms), 3))
    atoms.positions += shifts
    atoms.info["energy"] = np.square(shifts).sum() / 2
    atoms.info["stress"] = np.full(6, 0.01)
    atoms.arrays["forces"] = -shifts
    return atoms


def silicon_model(options: Options) -> Path:
    """Train M for a few steps, which gives a model of silicon whose forces are small."""
    data = options.folder / "silicon.xyz"
    ase.io.write(data, [silicon(1, seed) for seed in range(8)])
    return hvdtrain.train(model_m(data, 4, options, epochs=5) | {"output": options.folder / "silicon"}).model
