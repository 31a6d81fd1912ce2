"""What each of the defaults' main decisions is worth, on validation frames. No test file is read."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.accuracy.materials import write_splits
from benchmarks.harness import Config, Options, records, start_training
from benchmarks.inputs import TIAL, aspirin_file, mlearn_file

_VARIANTS: dict[str, Config] = {
    "The defaults": {},
    "Without radial decay": {"model": {"radial_decay": False}},
    "With first_l_max 2": {"model": {"first_l_max": 2}},
    "With a constant energy weight": {"loss": {"energy": 5.0}},
    "NequIP without the additions": {"model": {"preset": None}},
}


def decisions(options: Options) -> Iterator[str]:
    """Short runs with three seeds on Mo, Si and 100 frames of aspirin, each without one decision."""
    sets = {
        "Mo": (mlearn_file("Mo", "train", options), 30),
        "Si": (mlearn_file("Si", "train", options), 30),
        "aspirin": (aspirin_file("train", options, frames=125), 150),
    }
    yield from _compared(sets, _VARIANTS, options)


def ridge(options: Options) -> Iterator[str]:
    """Three seeds with and without the ridge penalty, on TiAl's training frames for long enough to overfit."""
    sets = {"TiAl": (write_splits(TIAL, options)[0], 150)}
    yield from _compared(sets, {"The defaults": {}, "Without the ridge": {"optimizer": {"ridge": 0}}}, options)


def _compared(sets: dict[str, tuple[Path, int]], configs: dict[str, Config], options: Options) -> Iterator[str]:
    """Yield the errors of each config on each set, which is a file and a number of epochs."""
    names = options.size(list(sets), quick=list(sets)[-1:])
    variants = options.size(list(configs), quick=list(configs)[:1])
    seeds = options.size(range(3), quick=[0])

    def last_errors(case: tuple[str, str, int]) -> tuple[float, float]:
        name, variant, seed = case
        file, epochs = sets[name]
        config = configs[variant] | {"seed": seed, "device": options.device}
        return _last_errors(config, file, options.size(epochs, quick=1), options.folder / f"{name}, {variant}, {seed}")

    with ThreadPoolExecutor(2) as pool:  # a run for each core
        results = pool.map(last_errors, product(names, variants, seeds))
        for name, variant in product(names, variants):
            energies, forces = zip(*(next(results) for _ in seeds), strict=True)
            by_seed = ", ".join(f"{error:.1f}" for error in forces)
            yield f"{name}. {variant}: MAE {statistics.mean(energies):.2f} meV/atom, and {by_seed} meV/Å"


def _last_errors(config: Config, file: Path, epochs: int, folder: Path) -> tuple[float, float]:
    """Return the last validation MAEs of energy and forces, in thousandths. A fifth of the frames is held out."""
    common = {"data": {"train": file, "validation": 0.2}, "training": {"epochs": epochs}}
    start_training(config | common, folder).finish()
    last = records(folder / "run", "validation")[-1]
    return 1e3 * last["energy_mae"], 1e3 * last["forces_mae"]
