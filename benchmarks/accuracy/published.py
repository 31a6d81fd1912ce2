"""Public data sets with fixed splits, from a config of the data and a budget alone, on two ranks."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import ase.io
from matplotlib.figure import Figure

from benchmarks.accuracy.scoring import Curve, errors, train_for, validation_curve
from benchmarks.harness import MACE_PYTHON, MACE_RECIPE, Job, Options
from benchmarks.inputs import aspirin_file, mlearn_file, nbmotaw, real_path
from hvdtrain.config.loading import load_config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.runtime.ranks import SingleProcess

_MLEARN_MINUTES = 6
_ASPIRIN_ATOMS = 21


class _Set(NamedTuple):
    """A data set, and the lowest test MAEs that are known for it."""

    name: str
    train: Path
    test: Path
    minutes: float
    best_known: str
    atoms: int = 1  # for which an energy error is given


def mlearn(options: Options) -> Iterator[str]:
    """The test errors on mlearn's Si, Li and Mo (6 minutes each)."""
    best_known = {"Si": "2.31, 52.3", "Li": "0.49, 10.1", "Mo": "2.94, 90.1"}
    for element in options.size(list(best_known), quick=["Si"]):
        files = mlearn_file(element, "train", options), mlearn_file(element, "test", options)
        yield _row(_Set(element, *files, _MLEARN_MINUTES, best_known[element]), options)


def alloy(options: Options) -> Iterator[str]:
    """The same on NbMoTaW (15 minutes)."""
    test = real_path("../benchmarks/nbmotaw/test") / options.size("", quick="W_Test.json.gz")
    yield _row(_Set("NbMoTaW", nbmotaw(options), test, 15, "5.15, 101.1"), options)


def aspirin(options: Options) -> Iterator[str]:
    """The same on rMD17's aspirin (30 minutes)."""
    files = aspirin_file("train", options), aspirin_file("test", options)
    yield _row(_Set("Aspirin", *files, 30, "2.2, 6.6", _ASPIRIN_ATOMS), options)


def _row(data: _Set, options: Options) -> str:
    config = {"data": {"train": data.train}}
    model, effort = train_for(data.minutes, config, options.folder / data.name, options, ranks=2)
    scores = errors(model, data.test)
    energy = f"{1e3 * data.atoms * scores['energy_mae']:.2f} {'meV/atom' if data.atoms == 1 else 'meV'}"
    forces = f"{1e3 * scores['forces_mae']:.1f} meV/Å"
    return f"{data.name}, {effort}: test MAE {energy}, {forces} (best known: {data.best_known})"


def beside_mace(options: Options) -> Iterator[str]:
    """The error against time on mlearn's Si, beside `mace_run_train` on two threads (6 minutes each)."""
    train_file = mlearn_file("Si", "train", options)
    run = options.folder.parent / "mlearn/Si/run"
    if not run.exists():  # or the part `mlearn` has just made it
        train_for(_MLEARN_MINUTES, {"data": {"train": train_file}}, options.folder / "Si", options, ranks=2)
        run = options.folder / "Si/run"
    curves = {"hvdtrain": validation_curve(run), "mace_run_train": _mace_curve(train_file, options)}
    for name, curve in curves.items():
        epochs = f"{len(curve.errors)} epochs in {curve.seconds[-1]:.0f} s"
        yield f"{name}: {epochs}, lowest validation force MAE {min(curve.errors):.1f} meV/Å"
    reached = curves["hvdtrain"].seconds_to(min(curves["mace_run_train"].errors))
    if reached is not None:
        yield f"hvdtrain reaches mace_run_train's lowest error after {reached:.0f} s"
    _plot(curves, options.folder / "accuracy.png")


def _mace_curve(train_file: Path, options: Options) -> Curve:
    """Train MACE on hvdtrain's split until the time is up. Its schedule does not depend on the length of the run."""
    dataset = load_dataset(load_config({"output": "-", "data": {"train": train_file}}), SingleProcess())
    frames = ase.io.read(train_file, ":", format="extxyz")
    for atoms in frames:
        atoms.calc.results["forces"] = atoms.arrays.pop("force")  # the name that the recipe gives
    for name, split in {"train": dataset.train, "valid": dataset.validation}.items():
        ase.io.write(options.folder / f"{name}.xyz", [frames[row] for row in options.size(split.rows, split.rows[:5])])
    command = [MACE_PYTHON, "-m", "mace.cli.run_train", *MACE_RECIPE, "--name=peer", f"--device={options.device}"]
    command += ["--train_file=train.xyz", "--valid_file=valid.xyz", "--max_num_epochs=100000"]
    results = options.folder / "results/peer_run-123_train.txt"
    with Job(command, options.folder, threads=2) as job:
        while job.is_running():
            time.sleep(2)
            curve = _read_mace_results(results)
            if curve.seconds and curve.seconds[-1] >= options.seconds(_MLEARN_MINUTES):
                return curve
    sys.exit(job.output())


def _read_mace_results(path: Path) -> Curve:
    """Return the validation errors so far. As for hvdtrain, only the time of steps and of validation counts."""
    curve = Curve([], [])
    elapsed = 0.0
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    for record in map(json.loads, whole_lines):
        if record["epoch"] is None:  # before the first step
            continue
        elapsed += record["time"]
        if record["mode"] == "eval":
            curve.errors.append(1e3 * record["mae_f"])
            curve.seconds.append(elapsed)
    return curve


def _plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.loglog(curve.seconds, curve.errors, marker="." if len(curve.errors) < 50 else None, label=name)
    axes.set(xlabel="Training time on two cores (s)", ylabel="Validation force MAE (meV/Å)", title="mlearn Si")
    axes.set_yticks([30, 50, 100, 200, 400], labels=["30", "50", "100", "200", "400"])
    axes.set_yticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
