"""Errors on acetylacetone and ethanol: after a given time, after selecting frames, and as validation shows them."""

import re
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import ase.io
import numpy as np

import hvdtrain
from benchmarks.accuracy.scoring import errors, train_for, without_core
from benchmarks.harness import MACE_PYTHON, MACE_RECIPE, Job, Options
from benchmarks.inputs import ACAC, ACAC_TESTS, data_file, frame_texts, real_path, write_frames
from hvdtrain import cli
from hvdtrain.models.saving import SavedModel

_COMMITTEE = 3


def defaults(options: Options) -> Iterator[str]:
    """Acetylacetone from the data and a budget alone (5 minutes), on two ranks."""
    config = {"data": {"train": data_file(ACAC, options)}}
    model, effort = train_for(5, config, options.folder / "job", options, ranks=2)
    yield effort
    for temperature, name in ACAC_TESTS.items():
        file = data_file(name, options)
        atoms = len(ase.io.read(file, 0))
        for label, variant in {"with the core": model, "without it": without_core(model)}.items():
            scores = errors(variant, file)
            yield f"{temperature}, {label}: {_describe(atoms * scores['energy_rmse'], scores['forces_rmse'])}"


def mace(options: Options) -> Iterator[str]:
    """The same for `mace_run_train` on two threads: its README's recipe, with a model and batch that suit a CPU."""

    def run_mace(module: str, *arguments: str) -> str:
        command = [MACE_PYTHON, "-m", f"mace.cli.{module}", *arguments, f"--device={options.device}"]
        job = Job(command, options.folder, threads=2)
        job.finish()
        return job.output()

    recipe = [f"--train_file={data_file(ACAC, options)}", "--valid_fraction=0.05", *MACE_RECIPE]
    trial_log = run_mace("run_train", *recipe, "--name=trial", f"--max_num_epochs={options.size(4, quick=2)}")
    ends = map(datetime.fromisoformat, re.findall(r"(?m)^(\S+ \S+) INFO: Epoch \d+:", trial_log))
    epoch_seconds = min((end - start).total_seconds() for start, end in pairwise(ends))  # the first ones warm up
    epochs = max(2, int(options.seconds(5) / epoch_seconds))
    started = time.monotonic()
    stages = [f"--max_num_epochs={epochs}", "--stage_two", f"--start_stage_two={int(0.8 * epochs)}"]
    run_mace("run_train", *recipe, "--name=peer", *stages)
    yield f"{epochs} epochs in {time.monotonic() - started:.0f} s"
    for temperature, name in ACAC_TESTS.items():
        file = data_file(name, options)
        files = ["--model=peer_stagetwo.model", f"--configs={file}", "--output=predicted.xyz"]
        run_mace("eval_configs", *files, "--default_dtype=float64")
        energy_errors = []
        force_errors = []
        predictions = ase.io.iread(options.folder / "predicted.xyz")
        for predicted, labelled in zip(predictions, ase.io.iread(file), strict=True):
            energy_errors.append(predicted.info["MACE_energy"] - labelled.get_potential_energy())
            force_errors.append(predicted.arrays["MACE_forces"] - labelled.get_forces())
        yield f"{temperature}: {_describe(_root_mean_square(energy_errors), _root_mean_square(force_errors))}"


def _root_mean_square(values: list) -> float:
    return np.sqrt(np.mean(np.square(values)))


def _describe(energy_rmse: float, forces_rmse: float) -> str:
    return f"RMSE {1e3 * energy_rmse:.2f} meV per molecule, {1e3 * forces_rmse:.2f} meV/Å"


def selection(options: Options) -> Iterator[str]:
    """A round of active learning: 50 frames of acetylacetone, and 50 more by `hvdtrain select` or by chance."""
    for seed in range(options.size(3, quick=1)):
        yield from _selection_round(seed, options)


def _selection_round(seed: int, options: Options) -> Iterator[str]:
    folder = options.folder / f"seed-{seed}"
    folder.mkdir()
    count = options.size(50, quick=4)
    training = {"epochs": options.size(50, quick=1)}

    def train(name: str, files: list[Path], model_seed: int) -> str:
        config = {"output": folder / name, "seed": model_seed, "device": options.device, "training": training}
        return str(hvdtrain.train(config | {"data": {"train": files, "validation": 0}}).model)

    # Halves of each trajectory, so that a pick is never the neighbour in time of a test frame.
    pool = []
    test_frames = []
    for name in ACAC_TESTS.values():
        frames = frame_texts(name, options)
        pool += frames[: len(frames) // 2]
        test_frames += frames[len(frames) // 2 :]
    pool_file = write_frames(folder / "pool.xyz", pool)
    test_file = write_frames(folder / "test.xyz", test_frames)

    random = np.random.RandomState(seed)
    start = write_frames(folder / "start.xyz", random.choice(frame_texts(ACAC, options), count, replace=False))
    committee = [train(f"member-{number}", [start], _COMMITTEE * seed + number) for number in range(_COMMITTEE)]
    picks = {"at random": write_frames(folder / "random.xyz", random.choice(pool, count, replace=False))}
    for name, models in {"by one model": committee[:1], "by three models": committee}.items():
        picks[name] = folder / f"{name}.xyz"
        if cli.main(["select", *models, f"--from={pool_file}", f"--count={count}", f"--output={picks[name]}"]):
            sys.exit(1)
    for name, file in picks.items():
        model = SavedModel.read(train(name, [start, file], seed))
        yield f"Seed {seed}, picked {name}: force RMSE {1e3 * errors(model, test_file)['forces_rmse']:.1f} meV/Å"


def validation(options: Options) -> Iterator[str]:
    """How far validation errors flatter a model if single MD steps are held out, and if blocks of them are.

    The first 1,000 steps of MD17's ethanol are the data. The last 500, which are well apart from those, are the test.
    """
    trajectory = np.load(real_path("formats/ethanol.npz"))
    count = options.size(1000, quick=40)

    def write_steps(name: str, steps: np.ndarray) -> str:
        path = options.folder / f"{name}.npz"
        np.savez(path, z=trajectory["z"], **{key: trajectory[key][steps] for key in ("R", "E", "F")})
        return str(path)

    test_file = write_steps("test", 1500 + np.arange(count // 2))
    # Shuffled steps are no trajectory, so they are held out one by one.
    orders = {"Single steps": np.random.RandomState(0).permutation(count), "Blocks": np.arange(count)}
    for name, steps in orders.items():
        data = {"train": write_steps(name, steps), "test": test_file, "units": {"energy": "kcal/mol"}}
        for seed in range(options.size(3, quick=1)):
            config = {
                "output": options.folder / f"{name} {seed}",
                "seed": seed,
                "device": options.device,
                "data": data | {"split_seed": seed},
                "model": {"preset": "fast"},
                "training": {"epochs": options.size(10, quick=1)},
            }
            scores = hvdtrain.train(config).errors
            held_out = 1e3 * scores["validation"]["forces_mae"]
            tested = 1e3 * scores["test"][test_file]["forces_mae"]
            yield f"{name}, seed {seed}: force MAE {held_out:.1f} meV/Å in validation, {tested:.1f} in the test"
