"""The defaults that depend on the data, on the model to start from, or on other keys. A checkpoint records them.

docs/performance.md and docs/fine-tuning.md have the measurements.
"""

import math
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.config.values import seconds
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store import FrameSet
from hvdtrain.models.recipe import find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import FORCES, STRESS
from hvdtrain.training.origin import began_elsewhere

_RATES = {"adam": 0.03, "adamw": 0.03, "muon": 0.01, "soap": 0.035}
_FINE_TUNING_RATES = {"adam": 0.005, "adamw": 0.005, "muon": 0.007, "soap": 0.01}
_IMPORTED_RATES = _FINE_TUNING_RATES | {"soap": 0.005}
_REPLAY_RATE = 0.002
_FEW_ATOMS, _VERY_FEW_ATOMS = 50_000, 10_000  # in all training frames
_LONG_BUDGET, _LONG_BUDGET_PER_ATOM = 600.0, 0.1  # seconds
# Slower to learn, but it overfits less.
_SMOOTH = {"model.radial_basis": 4, "model.radial_hidden": [32], "model.options": {"envelope_order": 3}}


def for_reading(base: SavedModel) -> dict[str, Any]:
    """Another package's reference energies need not be those of isolated atoms."""
    return {"data.reference_energies": "fit"} if began_elsewhere(base.origin) else {}


def chosen_defaults(config: Config, dataset: Dataset, base: SavedModel | None) -> dict[str, Any]:
    """By dotted key, for the keys that the config leaves out."""
    if base is None:
        values = _for_a_new_model(config, dataset.train) | _optimizer(config, dataset, _RATES) | _loss(config, dataset)
    elif began_elsewhere(base.origin):
        values = _for_an_imported_model(config)
    else:
        values = _optimizer(config, dataset, _FINE_TUNING_RATES) | _loss(config, dataset)
    if base is not None:
        values["model.repulsive_core"] = base.recipe.core
    if not dataset.train.has(STRESS).any():
        del values["loss.stress"]
    keys = {key: key.split(".") for key in values}
    return {key: values[key] for key, (part, own) in keys.items() if own not in getattr(config, part).model_fields_set}


def _for_a_new_model(config: Config, train: FrameSet) -> dict[str, Any]:
    if find_architecture(config.model.name).runs_users_code:
        return {"model.repulsive_core": config.model.zbl}
    if (atoms := train.column("atoms").sum()) >= _FEW_ATOMS:
        return {}
    if _is_default_network(config):
        if not train.column("pbc").any() and _has_time_to_converge(config, atoms):
            return _SMOOTH | {"model.l_max": 3}
        if atoms < _VERY_FEW_ATOMS:
            return dict(_SMOOTH)
    # One function for each Å is as much detail as few frames can pin down.
    return {"model.radial_basis": min(max(math.ceil(config.model.cutoff), 5), config.model.radial_basis)}


def _is_default_network(config: Config) -> bool:
    model = config.model
    shape_keys = {"cutoff", "options", *find_architecture(model.name).shape_keys}
    return model.name == "nequip" and not model.model_fields_set & shape_keys


def _has_time_to_converge(config: Config, atoms: int) -> bool:
    """It goes by the budget as written, so that all machines choose alike."""
    if (budget := config.training.budget) is None:
        return False
    return bool(seconds(str(budget)) >= max(_LONG_BUDGET, _LONG_BUDGET_PER_ATOM * atoms))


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


def _for_an_imported_model(config: Config) -> dict[str, Any]:
    """Its tensors differ tenfold in size. Adam learns the new frames fastest."""
    name = config.optimizer.name if "name" in config.optimizer.model_fields_set else "adam"
    rate = _REPLAY_RATE if config.replay.files else _IMPORTED_RATES[name]
    optimizer = {"optimizer.name": name, "optimizer.lr": rate, "optimizer.relative": True}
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
