"""Training a model as a job, and its errors on a file."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import Config, Options, records, start_training
from hvdtrain.evaluation import evaluate_files
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.ranks import SingleProcess

_UNITS = {"energy": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}


class Curve(NamedTuple):
    """A run's validation force MAE in meV/Å after each epoch, and its seconds until then."""

    errors: list[float]
    seconds: list[float]

    def seconds_to(self, error: float) -> float | None:
        return next((time for time, reached in zip(self.seconds, self.errors, strict=True) if reached <= error), None)


def validation_curve(run: Path) -> Curve:
    curve = Curve([], [])
    elapsed = 0.0
    for train, validation in zip(records(run, "train"), records(run, "validation"), strict=True):
        elapsed += train["seconds"] + validation["seconds"]
        curve.errors.append(1e3 * validation["forces_mae"])
        curve.seconds.append(elapsed)
    return curve


def train_for(
    minutes: float, config: Config, folder: Path, options: Options, ranks: int = 1, threads: int = 1
) -> tuple[SavedModel, str]:
    """Train with that default budget. Return the model, and a text with the epochs and the time from launch to exit."""
    config = config | {"device": options.device, "training": {"budget": f"{options.seconds(minutes):g}s"}}
    started = time.monotonic()
    start_training(config, folder, ranks, threads).finish()
    seconds = time.monotonic() - started
    epochs = len(records(folder / "run", "train"))
    return SavedModel.read(folder / "run"), f"{epochs} epochs in {seconds:.0f} s"


def errors(model: SavedModel, file: Path, head: str | None = None) -> dict[str, Any]:
    """Return the errors as `hvdtrain evaluate --json` gives them."""
    settings = evaluate_files.settings_for(model, [str(file)], [])
    return evaluate_files.evaluate(model, settings, SingleProcess(), None, head)


def describe(title: str, scores: dict[str, Any]) -> Iterator[str]:
    """Yield the RMSEs of all frames, and of each type of frame if there are several."""
    figures = []
    for target, unit in _UNITS.items():
        if scores.get(f"{target}_rmse") is not None:
            figures.append(f"{1e3 * scores[f'{target}_rmse']:.1f} {unit}")
    yield f"{title}, RMSE on {scores['frames']} frames: {', '.join(figures)}"
    if len(scores.get("config_types", ())) > 1:
        for config_type, type_scores in scores["config_types"].items():
            yield from describe(f"  {config_type}", type_scores)


def without_core(model: SavedModel) -> SavedModel:
    weights = {name: tensor for name, tensor in model.weights.items() if not name.startswith("core.")}
    return replace(model, recipe=replace(model.recipe, core=False), weights=weights)
