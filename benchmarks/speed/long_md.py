"""The pair style in a real LAMMPS, with the `fast` preset and with a student of SevenNet-0."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from ase.build import bulk

from benchmarks.accuracy.scoring import errors, train_for
from benchmarks.harness import Job, Options, spread, write_config
from benchmarks.inputs import mlearn_file, sevennet_file
from benchmarks.lammps_runs import SNAP, Md, Simulation, lammps_turns, pair_style, take_turn
from hvdtrain.deploy.predictor import Predictor, read_model
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.allocator import keep_freed_memory


def beside_snap(options: Options) -> Iterator[str]:
    """The `fast` preset on mlearn's Si (3 minutes): its test errors, and its speed beside SNAP."""
    model = _fast_model(options)
    scores = errors(SavedModel.read(model), mlearn_file("Si", "test", options))
    yield f"Test MAE {1e3 * scores['energy_mae']:.2f} meV/atom, {1e3 * scores['forces_mae']:.1f} meV/Å"
    yield from _compare({"SNAP": (SNAP, 2), "fast": (pair_style(model, options), 50)}, options.size(8, 2), options)


def overheads(options: Options) -> Iterator[str]:
    """What LAMMPS adds to the force call, and what two ranks and 100,000 atoms cost, for that model and the default."""
    default = options.folder / "default"
    train_for(0.25, {"data": {"train": mlearn_file("Si", "train", options)}}, default, options, ranks=2)
    for name, (model, steps) in {"fast": (_fast_model(options), 20), "default": (default / "run", 2)}.items():
        yield from (f"{name}: {line}" for line in _overheads(model, steps, options))


def _overheads(model: Path, steps: int, options: Options) -> Iterator[str]:
    """A turn on 10,000 atoms has so many steps."""
    style = pair_style(model, options)
    yield _beside_the_force_call(model, 10 * steps, options)

    side = options.size(10, quick=2)
    halves = [Md(style, (side, side, side), 2 * steps, core=core) for core in (0, -1)]
    whole = Md(style, (2 * side, side, side), 2 * steps, ranks=2)
    apart, together = lammps_turns([halves, [whole]], options)
    yield f"{whole.atoms:,} atoms on two ranks, against two independent halves: {spread(apart / together, '.0%')}"

    small = Md(style, options.size((10, 10, 13), quick=(2, 2, 2)), 2 * steps)
    large = Md(style, options.size((20, 25, 25), quick=(3, 3, 3)), max(1, steps // 5))
    of_small, of_large = lammps_turns([[small], [large]], options)
    yield f"{small.atoms:,} atoms: {spread(1e6 * of_small / small.atoms, '.1f', ' µs')} for each atom and step"
    ratio = spread((of_large / large.atoms) / (of_small / small.atoms), ".2f", "×")
    yield f"The time for each of {large.atoms:,} atoms over that: {ratio}"


def student(options: Options) -> Iterator[str]:
    """A student of SevenNet-0 on the structures of mlearn's Si: its error in its own MD, and its speed."""
    folder = options.folder / "job"
    data = {"train": mlearn_file("Si", "train", options), "test": mlearn_file("Si", "test", options)}
    write_config({"data": data, "device": options.device, "training": {"budget": f"{options.seconds(3):g}s"}}, folder)
    command = [sys.executable, "-m", "hvdtrain"]
    Job([*command, "import", sevennet_file(), "teacher.safetensors"], folder).finish()
    started = time.monotonic()
    frames = options.size(400, quick=2)
    Job([*command, "distill", "teacher.safetensors", "config.yaml", "--frames", frames], folder, ranks=2).finish()
    report = json.loads((folder / "run/distillation.json").read_text())
    yield f"Distilling took {time.monotonic() - started:.0f} s"
    if report["md"]:
        rmse, rms = report["md"]["forces_rmse"], report["md_force_rms"]
        yield f"In {report['md_frames']} frames of its MD: force RMSE {1e3 * rmse:.1f} meV/Å, {rmse / rms:.1%} of RMS"
    for name, scores in report["labels"]["test"].items():
        yield f"The {name}'s force MAE on the test frames: {1e3 * scores['forces_mae']:.1f} meV/Å"
    models = {"SevenNet-0": (folder / "teacher.safetensors", 2), "the student": (folder / "run", 50)}
    styles = {name: (pair_style(path, options), steps) for name, (path, steps) in models.items()}
    yield from _compare(styles, options.size(5, quick=2), options)


def _fast_model(options: Options) -> Path:
    """Train the model, unless another part of this command has."""
    folder = options.folder.parent / "fast-silicon"
    if not folder.exists():
        config = {"data": {"train": mlearn_file("Si", "train", options)}, "model": {"preset": "fast"}}
        train_for(3, config, folder, options, ranks=2)
    return folder / "run"


def _compare(styles: dict[str, tuple[str, int]], side: int, options: Options) -> Iterator[str]:
    """Time two pair styles, each with its steps in a turn, on one core."""
    runs = [Md(style, (side, side, side), steps) for style, steps in styles.values()]
    seconds = lammps_turns([[md] for md in runs], options)
    for name, md, of_steps in zip(styles, runs, seconds, strict=True):
        yield f"{name}, {md.atoms:,} atoms: {spread(1e6 * of_steps / md.atoms, '.1f', ' µs')} for each atom and step"
    yield f"Ratio of the speeds: {spread(seconds[0] / seconds[1], '.1f', '×')}"


def _beside_the_force_call(path: Path, steps: int, options: Options) -> str:
    """A whole step on 512 atoms, against the model's call on a graph that is ready."""
    torch.set_num_threads(1)
    keep_freed_memory()
    model = Predictor(*read_model(path, False, None, None), options.device, "fused")
    atoms = bulk("Si", a=5.46, cubic=True).repeat(4)
    atoms.rattle(0.06)
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, model.potential.cutoff)
    graph = Graph.join([model.species_of(atoms.numbers)], [pairs], model.dtype)
    steps = options.size(steps, quick=2)

    def force_call() -> float:
        started = time.perf_counter()
        for _ in range(steps):
            model.predict(graph, 0.0, False)["forces"].cpu()
        return (time.perf_counter() - started) / steps

    with ExitStack() as stack:
        simulation = Simulation(Md(pair_style(path, options), (4, 4, 4), steps), options, stack)
        turns = [(take_turn([simulation]), force_call()) for _ in range(1 + options.turns)]
    in_lammps, alone = np.transpose(turns[1:])
    times = (
        f"a step takes {spread(1e3 * in_lammps, '.2f', ' ms')}, and the force call {spread(1e3 * alone, '.2f', ' ms')}"
    )
    return f"On 512 atoms {times}: {spread(in_lammps / alone, '.2f', '×')}"
