"""The defaults that depend on the data, on the model to start from, or on other keys. A checkpoint records them.

docs/performance.md and docs/fine-tuning.md have the measurements.
"""

import math
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.recipe import find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import FORCES, STRESS
from hvdtrain.training.origin import began_elsewhere

_RATES = {"adam": 0.03, "adamw": 0.03, "muon": 0.01, "soap": 0.035}
_FINE_TUNING_RATES = {"adam": 0.005, "adamw": 0.005, "muon": 0.007, "soap": 0.01}
_IMPORTED_RATES = _FINE_TUNING_RATES | {"soap": 0.005}
_REPLAY_RATE = 0.002
_FEWEST_STEPS_PER_EPOCH = 4
_LONGEST_WARMUP = 0.2  # of all steps


def for_reading(base: SavedModel) -> dict[str, Any]:
    """Another package's reference energies need not be those of isolated atoms."""
    return {"data.reference_energies": "fit"} if began_elsewhere(base.origin) else {}


def chosen_defaults(config: Config, dataset: Dataset, base: SavedModel | None) -> dict[str, Any]:
    """By dotted key, for the keys that the config leaves out."""
    if base is None:
        values = _for_a_new_model(config) | _optimizer(config, dataset, _RATES) | _loss(config, dataset)
    elif began_elsewhere(base.origin):
        values = _for_an_imported_model(config, dataset)
    else:
        values = _optimizer(config, dataset, _FINE_TUNING_RATES) | _loss(config, dataset)
    if base is not None:
        values["model.repulsive_core"] = base.recipe.core
    if not dataset.train.has(STRESS).any():
        del values["loss.stress"]
    batch_size = max(1, len(dataset.train) // _FEWEST_STEPS_PER_EPOCH)
    if batch_size < config.training.batch_size:
        values["training.batch_size"] = batch_size
    return _left_out(values, config)


def for_the_length(config: Config, train: FrameSet) -> dict[str, Any]:
    """The defaults that can be chosen only once the number of epochs is known."""
    steps = config.training.epochs * plan.steps_per_epoch(train, config.training.batch_size)
    warmup = int(_LONGEST_WARMUP * steps)
    return _left_out({"schedule.warmup_steps": warmup}, config) if warmup < config.schedule.warmup_steps else {}


def _left_out(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """The values of those dotted keys that the config does not set."""
    kept = {}
    for key, value in values.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            kept[key] = value
    return kept


def _for_a_new_model(config: Config) -> dict[str, Any]:
    if find_architecture(config.model.name).runs_users_code:
        return {"model.repulsive_core": config.model.zbl}
    return {}


def _optimizer(config: Config, dataset: Dataset, rates: dict[str, float]) -> dict[str, Any]:
    values = {"optimizer.lr": rates[config.optimizer.name]}
    if config.optimizer.name == "soap":  # with more frames, an epoch still shrinks the weights by the same share
        values["optimizer.weight_decay"] = _rounded(1 / max(len(dataset.train), 500))
    return values


def _loss(config: Config, dataset: Dataset) -> dict[str, Any]:
    values = {"loss.energy": 5.0, "loss.stress": 10.0}
    if config.loss.kind == "mae":
        return dict.fromkeys(values, 1.0)
    if config.loss.kind == "huber":
        spread = max(head.residual_rms for head in dataset.statistics.heads.values())
        values["loss.huber_delta"] = delta = _rounded(max(0.3 * (_typical_force(dataset.train) or spread), 0.01))
        # Among nearly relaxed frames of many compounds, the energies' errors would drown those of the forces.
        values["loss.energy"] = _rounded(max(5 * delta / max(spread, delta), 1))
    return values


def _for_an_imported_model(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Its tensors differ tenfold in size. Adam learns the new frames fastest."""
    name = config.optimizer.name if "name" in config.optimizer.model_fields_set else "adam"
    rate = _REPLAY_RATE if config.replay.files else _IMPORTED_RATES[name]
    optimizer = {"optimizer.name": name, "optimizer.lr": rate, "optimizer.relative": True}
    if "kind" in config.loss.model_fields_set and config.loss.kind == "huber":
        return optimizer | _loss(config, dataset)
    return optimizer | {"loss.kind": "mae", "loss.energy": 1.0, "loss.stress": 1.0}


def _typical_force(train: FrameSet) -> float | None:
    """The force RMS of the median atom's frame, which a few frames with huge forces do not move."""
    frames = train.having(FORCES)
    if not len(frames):
        return None
    squares = frames.column("force_squares") / frames.sizes(FORCES)
    order = np.argsort(squares)
    atoms = frames.column("atoms")[order].cumsum()
    return math.sqrt(squares[order[np.searchsorted(atoms, atoms[-1] / 2)]])


def _rounded(value: float) -> float:
    """Short enough to read, and the same on every CPU."""
    return float(f"{value:.2g}")
