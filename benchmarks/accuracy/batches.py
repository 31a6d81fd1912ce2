"""`training.batch_size: auto` beside the defaults of hvdtrain 0.2, on the same validation frames.

Both run on today's code, with NequIP in its original form. Version 0.2 had batches of 10, and chose its radial
functions by the data.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.accuracy.scoring import Curve, validation_curve
from benchmarks.harness import Config, Options, spread, start_training
from benchmarks.inputs import ACAC, data_file, mlearn_silicon, nbmotaw

_PLAIN = {"preset": None}
_SMOOTH = {"radial_basis": 4, "radial_hidden": [32], "options": {"envelope_order": 3}}


def equal_epochs(options: Options) -> Iterator[str]:
    """NbMoTaW after 30 epochs with `auto`, and with batches of 10."""
    pairs = list(_train_both(nbmotaw(options), {"radial_basis": 8}, 30, options.folder, options))
    for title, curves in zip(("auto", "version 0.2"), zip(*pairs, strict=True), strict=True):
        errors = spread([curve.errors[-1] for curve in curves], ".2f", " meV/Å")
        yield f"{title}: a validation force MAE of {errors} in {spread([c.seconds[-1] for c in curves], '.0f', ' s')}"


def equal_errors(options: Options) -> Iterator[str]:
    """The time in which `auto` reaches the lowest validation error of batches of 10, on two small data sets."""
    cases = {"acetylacetone": (data_file(ACAC, options), _SMOOTH), "Si": (mlearn_silicon(options), {"radial_basis": 5})}
    for name, (data, old_model) in cases.items():
        for seed, (new, old) in enumerate(_train_both(data, old_model, 100, options.folder / name, options)):
            error = min(old.errors)
            seconds = new.seconds_to(error)
            reached = f"{seconds:.0f} s" if seconds else f"only {min(new.errors):.2f} in {new.seconds[-1]:.0f} s"
            before = f"{error:.2f} meV/Å at {old.seconds_to(error):.0f} s"
            yield f"{name}, seed {seed}: version 0.2 has {before}, and auto {reached}"


def _train_both(
    data: Path, old_model: Config, epochs: int, folder: Path, options: Options
) -> Iterator[tuple[Curve, Curve]]:
    """Yield for each seed the run with today's defaults and that with the old ones, which train side by side."""
    for seed in options.size(range(3), quick=[0]):
        training = {"epochs": options.size(epochs, quick=1)}
        new = {"seed": seed, "device": options.device, "data": {"train": data}, "training": training, "model": _PLAIN}
        old = new | {"model": old_model | _PLAIN, "training": training | {"batch_size": 10}}
        with (
            start_training(new, folder / f"new-{seed}") as first,
            start_training(old, folder / f"old-{seed}") as second,
        ):
            first.finish()
            second.finish()
        yield validation_curve(first.folder / "run"), validation_curve(second.folder / "run")
