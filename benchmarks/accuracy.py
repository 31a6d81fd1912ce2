"""Trains the shipped configs on real data, and prints their test errors. Run `make peers` first.

HVDTRAIN_DATA=FOLDER python -m benchmarks.accuracy OUTPUT [--cores 2] [--parts molecule mace material]
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np

from benchmarks.common import MACE_PYTHON, REPOSITORY, data_file, launcher, run_job
from benchmarks.epochs import mace_epoch_seconds
from hvdtrain import Calculator

BUDGET_SECONDS = 1800
_ACAC_TESTS = ("acac at 300 K", "acac at 600 K")


def train(config: str, folder: Path, cores: int, *overrides: str) -> float:
    """Runs a file of configs/ with a rank on each core, and gives the seconds from launch to exit."""
    folder.mkdir(parents=True)
    started = time.monotonic()
    command = [sys.executable, "-m", "hvdtrain", REPOSITORY / "configs" / config, "output=run", *overrides]
    run_job([*launcher(cores), *command], folder)
    return time.monotonic() - started


def path_key(key: str, path: Path) -> str:
    return f"{key}={json.dumps(str(path))}"


def molecule_errors(labelled: Path, energies: list[float], forces: list[np.ndarray]) -> str:
    frames = ase.io.read(labelled, ":")
    energy = np.subtract(energies, [atoms.get_potential_energy() for atoms in frames])
    force = np.subtract(forces, [atoms.get_forces() for atoms in frames])
    return f"{1e3 * np.mean(energy**2) ** 0.5:.2f} meV per molecule, {1e3 * np.mean(force**2) ** 0.5:.1f} meV/Å"


def molecule(folder: Path, cores: int) -> Iterator[str]:
    seconds = train("molecule.yaml", folder, cores, path_key("data.train", data_file("acac")), "data.test=[]")
    yield f"hvdtrain, {seconds / 60:.1f} minutes"
    calculator = Calculator(folder / "run/model.safetensors")
    for name in _ACAC_TESTS:
        results = [
            (calculator.get_potential_energy(atoms), calculator.get_forces(atoms))
            for atoms in ase.io.iread(data_file(name))
        ]
        yield f"{name}: {molecule_errors(data_file(name), *map(list, zip(*results, strict=True)))}"


def mace(folder: Path, cores: int) -> Iterator[str]:
    """The recipe of MACE's README, with a model and a batch that suit a CPU, and as many epochs as fit."""
    folder.mkdir(parents=True)
    options = (
        "--valid_fraction=0.05 --energy_key=energy --forces_key=forces --E0s=average --hidden_irreps=32x0e+32x1o "
        "--r_max=5.0 --batch_size=5 --ema --ema_decay=0.99 --amsgrad --default_dtype=float32 --plot=False"
    )
    command = [MACE_PYTHON, "-m", "mace.cli.run_train", f"--train_file={data_file('acac')}", *options.split()]
    output, _ = run_job([*command, "--name=trial", "--max_num_epochs=4"], folder, threads=cores)
    epochs = int(BUDGET_SECONDS / min(mace_epoch_seconds(output)))  # the first epochs include warming up
    started = time.monotonic()
    stages = [f"--max_num_epochs={epochs}", "--stage_two", f"--start_stage_two={int(0.8 * epochs)}"]
    run_job([*command, "--name=peer", *stages], folder, threads=cores)
    yield f"mace_run_train, {epochs} epochs, {(time.monotonic() - started) / 60:.1f} minutes"
    for name in _ACAC_TESTS:
        scratch = folder / name
        scratch.mkdir()
        files = ["--model=../peer_stagetwo.model", f"--configs={data_file(name)}", "--output=predicted.xyz"]
        run_job([MACE_PYTHON, "-m", "mace.cli.eval_configs", *files, "--default_dtype=float64"], scratch, cores)
        frames = ase.io.read(scratch / "predicted.xyz", ":")
        energies, forces = [f.info["MACE_energy"] for f in frames], [f.arrays["MACE_forces"] for f in frames]
        yield f"{name}: {molecule_errors(data_file(name), energies, forces)}"


def tial_frames(for_test: bool) -> list[str]:
    """Every fifth frame is a test frame. The text is copied, so that no label passes through another writer."""
    lines, frames = data_file("tial").read_text().splitlines(keepends=True), []
    while lines:
        length = int(lines[0]) + 2
        frames.append("".join(lines[:length]))
        del lines[:length]
    return [text for i, text in enumerate(frames) if (i % 5 == 4) == for_test]


def write(path: Path, frames: list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(frames))
    return path


def tial_errors(run: Path, test: Path) -> Iterator[str]:
    output, _ = run_job([sys.executable, "-m", "hvdtrain", "evaluate", "run", test, "--json"], run)
    for name, errors in json.loads(output[output.index("{") :])["config_types"].items():
        energy, forces, stress = (1e3 * errors[f"{quantity}_rmse"] for quantity in ("energy", "forces", "stress"))
        yield f"{run.name}, {errors['frames']} {name}: {energy:.1f} meV/atom, {forces:.1f} meV/Å, {stress:.1f} meV/Å³"


def material(folder: Path, cores: int) -> Iterator[str]:
    frames = path_key("data.train", write(folder / "train.xyz", tial_frames(False)))
    for config in ("minimal", "material"):
        yield f"{config}, {train(f'{config}.yaml', folder / config, cores, frames) / 60:.1f} minutes"
        yield from tial_errors(folder / config, write(folder / "test.xyz", tial_frames(True)))


PARTS = {"molecule": molecule, "mace": mace, "material": material}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    folders = {part: arguments.output.absolute() / part for part in arguments.parts}
    if used := [str(folder) for folder in folders.values() if folder.exists()]:
        sys.exit(f"Remove {', '.join(used)} first: a resumed run would give a wrong time.")
    for part, folder in folders.items():
        for line in PARTS[part](folder, arguments.cores):
            print(line, flush=True)


if __name__ == "__main__":
    main()
