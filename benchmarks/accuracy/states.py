"""One model for three charge states beside a model for each. The data are synthetic, labelled by GFN2-xTB."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import molecule

from benchmarks.accuracy.scoring import errors
from benchmarks.harness import Options, start_training
from hvdtrain.models.saving import SavedModel

SPINS = {-1: 2, 0: 1, 1: 2}  # by charge
_MOLECULES = ("H2CO", "HCOOH", "CH3CHO")
_RATTLE = 0.05  # Å


def xtb_frames(names: Sequence[str], charge: int, count: int, seed: int) -> list[Atoms]:
    """Return so many rattled copies of each of ASE's named molecules, with that charge and with tblite's labels."""
    from tblite.ase import TBLite

    random = np.random.RandomState(seed)
    frames = []
    for name in names:
        for _ in range(count):
            atoms = Atoms(molecule(name).numbers, molecule(name).positions)
            atoms.rattle(_RATTLE, rng=random)
            calculator = TBLite(charge=charge, multiplicity=SPINS[charge], verbosity=0)
            atoms.arrays["REF_forces"] = calculator.get_forces(atoms)
            atoms.info.update(REF_energy=calculator.get_potential_energy(atoms), charge=charge, spin=SPINS[charge])
            frames.append(atoms)
    return frames


def charges(options: Options) -> Iterator[str]:
    """Three molecules as anions, neutral and as cations: one model beside three, with the same epochs."""
    train_files = [_write(charge, "train", options.size(40, quick=2), options) for charge in SPINS]
    test_files = [_write(charge, "test", options.size(30, quick=1), options) for charge in SPINS]
    config = {"device": options.device, "training": {"epochs": options.size(100, quick=1)}}
    with start_training(config | {"data": {"train": train_files}}, options.folder / "joint") as joint:
        for file in train_files:
            start_training(config | {"data": {"train": file}}, options.folder / file.stem).finish()
        joint.finish()
    together = SavedModel.read(options.folder / "joint/run")
    for charge, train_file, test_file in zip(SPINS, train_files, test_files, strict=True):
        one = errors(together, test_file)["forces_mae"]
        own = errors(SavedModel.read(options.folder / train_file.stem / "run"), test_file)["forces_mae"]
        yield f"Charge {charge}: force MAE {1e3 * one:.1f} meV/Å, against {1e3 * own:.1f} alone: {one / own:.2f} times"


def _write(charge: int, split: str, count: int, options: Options) -> Path:
    """Write one state's frames. No two files share a geometry."""
    path = options.folder / f"{split}{charge:+}.xyz"
    seed = 1 + charge + (10 if split == "test" else 0)
    ase.io.write(path, xtb_frames(_MOLECULES, charge, count, seed))
    return path
