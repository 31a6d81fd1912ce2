"""Trains on materials with the release's material.yaml, and then with today's defaults for as long, on two threads.

HVDTRAIN_DATA=FOLDER python -m benchmarks.materials OUTPUT [--parts tial mptrj holes]
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from ase import Atoms

import hvdtrain
from benchmarks.common import REPOSITORY, errors, frame_texts, run_job
from benchmarks.release import RELEASE, check_out_release
from hvdtrain.models.saving import SavedModel

RELEASE_EPOCHS = {"tial": 100, "mptrj": 12}  # its config has 100, which takes long on MPtrj


def write_splits(data: str, folder: Path) -> tuple[Path, Path]:
    """Every fifth frame is a test frame, unless it has an element that the others lack."""

    def elements(text: str) -> set[str]:
        return {line.split()[0] for line in text.splitlines()[2:]}

    frames = frame_texts(data)
    train = [text for number, text in enumerate(frames) if number % 5 != 4]
    known = set().union(*map(elements, train))
    (folder / "train.xyz").write_text("".join(train))
    (folder / "test.xyz").write_text("".join(text for text in frames[4::5] if elements(text) <= known))
    return folder / "train.xyz", folder / "test.xyz"


def without_core(model: SavedModel) -> SavedModel:
    weights = {name: tensor for name, tensor in model.weights.items() if not name.startswith("core.")}
    return replace(model, recipe=replace(model.recipe, core=False), weights=weights)


def timed(config: dict[str, Any], folder: Path) -> float:
    """From launch to exit, after a step that fills the caches. Python takes any hvdtrain in `folder` first."""
    (folder / "config.yaml").write_text(json.dumps(config | {"output": "run", "device": "cpu"}))
    command = [sys.executable, "-m", "hvdtrain", "config.yaml"]
    run_job([*command, "output=warm-up", "training={max_time: 0.001s}"], folder, 2)
    started = time.monotonic()
    run_job(command, folder, 2)
    return time.monotonic() - started


def described(scores: dict[str, Any]) -> str:
    units = {"energy": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}
    return ", ".join(f"{1e3 * scores[f'{n}_rmse']:.1f} ({1e3 * scores[f'{n}_mae']:.1f}) {u}" for n, u in units.items())


def equal_time(data: str, folder: Path) -> Iterator[str]:
    (train, test), old, new = write_splits(data, folder), folder / "release", folder / "today"
    old.mkdir(), new.mkdir()
    text = subprocess.check_output(["git", "show", f"{RELEASE}:configs/material.yaml"], cwd=REPOSITORY)
    config = yaml.safe_load(text) | {"data": {"train": str(train)}}
    config["training"]["epochs"] = RELEASE_EPOCHS[data]
    seconds = {"release": timed(config, check_out_release(old))}
    seconds["today"] = timed({"data": config["data"], "training": {"budget": f"{seconds['release']:.0f}s"}}, new)
    models = {name: SavedModel.read(folder / name / "run") for name in seconds}
    yield f"{data}: " + ", ".join(f"{name} {spent:.0f} s" for name, spent in seconds.items()) + ". Test RMSE (MAE):"
    for name, model in (models | {"today, without the core": without_core(models["today"])}).items():
        scores = errors(model, test)
        yield f"  {name}, {scores['frames']} frames: {described(scores)}"
        groups = scores["config_types"] if len(scores["config_types"]) > 1 else {}
        yield from (f"    {own['frames']} {kind}: {described(own)}" for kind, own in groups.items())


def holes(_: str, folder: Path) -> Iterator[str]:
    """L1₀ TiAl under compression, with a model that has had six epochs."""
    overrides = [f"data.train={write_splits('tial', folder)[0]}", f"output={folder / 'run'}", "training.epochs=6"]
    model = hvdtrain.train(REPOSITORY / "configs/material.yaml", overrides).model
    without_core(SavedModel.read(model)).write(bare := folder / "bare.safetensors")
    scales = np.arange(100, 29, -1) / 100
    cells = [
        Atoms("TiAl", scaled_positions=[[0] * 3, [0.5] * 3], cell=s * np.array([2.82, 2.82, 4.07]), pbc=True)
        for s in scales
    ]
    for name, path in {"with the core": model, "without it": bare}.items():
        calculator = hvdtrain.Calculator(path, "cpu")
        energies = np.array([calculator.get_potential_energy(atoms) / 2 for atoms in cells])
        shown = ", ".join(f"{s:.2f}: {e - energies[0]:.4g}" for s, e in zip(scales[5::5], energies[5::5], strict=True))
        yield f"{name}, eV/atom by scale: {shown}. Rises all the way from 0.95: {(np.diff(energies[5:]) > 0).all()}"


def main() -> None:
    parts = {"tial": equal_time, "mptrj": equal_time, "holes": holes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        if (folder := arguments.output.absolute() / part).exists():
            sys.exit(f"Remove {folder} first: a resumed run would give a wrong time.")
        folder.mkdir(parents=True)
        print(*parts[part](part, folder), sep="\n", flush=True)


if __name__ == "__main__":
    main()
