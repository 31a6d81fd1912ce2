"""Trains on acetylacetone for a given time, and prints the test errors. The part `mace` needs `make peers`.

HVDTRAIN_DATA=FOLDER python -m benchmarks.accuracy OUTPUT [--cores 2] [--minutes 5] [--parts molecule mace]
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np

from benchmarks.common import MACE_PYTHON, data_file, errors, launcher, run_job
from benchmarks.epochs import mace_epoch_seconds
from benchmarks.materials import without_core
from hvdtrain.models.saving import SavedModel

_ACAC_TESTS = ("acac at 300 K", "acac at 600 K")


def molecule_errors(labelled: Path, energies: list[float], forces: list[np.ndarray]) -> str:
    frames = ase.io.read(labelled, ":")
    energy = np.subtract(energies, [atoms.get_potential_energy() for atoms in frames])
    force = np.subtract(forces, [atoms.get_forces() for atoms in frames])
    return f"{1e3 * np.mean(energy**2) ** 0.5:.2f} meV per molecule, {1e3 * np.mean(force**2) ** 0.5:.1f} meV/Å"


def molecule(folder: Path, cores: int, minutes: float) -> Iterator[str]:
    """From the output, the data and a budget alone, with a rank on each core. The time runs from launch to exit."""
    folder.mkdir(parents=True)
    config = {"output": "run", "data": {"train": str(data_file("acac"))}, "training": {"budget": f"{minutes:g}m"}}
    (folder / "config.yaml").write_text(json.dumps(config))
    started = time.monotonic()
    run_job([*launcher(cores), sys.executable, "-m", "hvdtrain", "config.yaml"], folder)
    epochs = json.loads((folder / "run/status.json").read_text())["epoch"]
    yield f"hvdtrain, {epochs} epochs in {(time.monotonic() - started) / 60:.1f} minutes"
    model = SavedModel.read(folder / "run")
    for name in _ACAC_TESTS:
        atoms = len(ase.io.read(data_file(name), 0))
        scores, bare = (errors(own, data_file(name)) for own in (model, without_core(model)))
        energy, forces = 1e3 * atoms * scores["energy_rmse"], 1e3 * scores["forces_rmse"]
        without = f"{1e3 * bare['forces_rmse']:.2f} without the core"
        yield f"{name}: {energy:.2f} meV per molecule, {forces:.2f} meV/Å ({without})"


def mace(folder: Path, cores: int, minutes: float) -> Iterator[str]:
    """The recipe of MACE's README, with a model and a batch that suit a CPU, and as many epochs as fit."""
    folder.mkdir(parents=True)
    options = (
        "--valid_fraction=0.05 --energy_key=energy --forces_key=forces --E0s=average --hidden_irreps=32x0e+32x1o "
        "--r_max=5.0 --batch_size=5 --ema --ema_decay=0.99 --amsgrad --default_dtype=float32 --plot=False"
    )
    command = [MACE_PYTHON, "-m", "mace.cli.run_train", f"--train_file={data_file('acac')}", *options.split()]
    output, _ = run_job([*command, "--name=trial", "--max_num_epochs=4"], folder, threads=cores)
    epochs = int(60 * minutes / min(mace_epoch_seconds(output)))  # the first epochs include warming up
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


def main() -> None:
    parts = {"molecule": molecule, "mace": mace}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    folders = {part: arguments.output.absolute() / part for part in arguments.parts}
    if used := [str(folder) for folder in folders.values() if folder.exists()]:
        sys.exit(f"Remove {', '.join(used)} first: a resumed run would give a wrong time.")
    for part, folder in folders.items():
        for line in parts[part](folder, arguments.cores, arguments.minutes):
            print(line, flush=True)


if __name__ == "__main__":
    main()
