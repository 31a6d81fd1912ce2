"""The defaults that depend on the data, on the model to start from, or on other keys. A checkpoint records them.

Each function gives values by dotted key. docs/performance.md has the measurements behind them.
"""

import math
from typing import Any

from hvdtrain.config.loading import with_defaults
from hvdtrain.config.presets import has_presets, preset_defaults
from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.recipe import find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import FORCES, STRESS
from hvdtrain.training import batch_defaults
from hvdtrain.training.origin import began_elsewhere

Defaults = dict[str, Any]

# The highest learning rate of each optimizer.
_RATES = {"adam": 0.03, "adamw": 0.03, "muon": 0.01, "soap": 0.035}
_FINE_TUNING_RATES = {"adam": 0.005, "adamw": 0.005, "muon": 0.007, "soap": 0.01}
_IMPORTED_RATES = _FINE_TUNING_RATES | {"soap": 0.005}
_REPLAY_RATE = 0.002

_FIRST_ENERGY_WEIGHT, _LAST_ENERGY_WEIGHT = 2.0, 300.0
_RIDGE = 1.5e-5  # for weights that start with unit variance, as those of the built-in networks do
_HOT_FORCE = 2.5  # eV/Å; TiAl at 5000 K has 3.5, and mlearn's metals have under 1
_MOST_ATOMS_WITH_FULL_RIDGE = 200_000
_LONGEST_WARMUP = 0.2  # of all steps


def of_the_preset(config: Config) -> Defaults:
    """The network of `model.preset`. A preset that could have no effect is refused."""
    model = config.model
    values = preset_defaults(model.name, model.preset if has_presets(model) else None)
    has_no_presets = "model.preset" in values
    # `balanced` passes, so that the config of a finished run can be used to train its model further.
    if has_no_presets and model.preset not in (None, "balanced"):
        reason = "Fine-tuning keeps the architecture" if model.init_from else f"{model.name} has no presets"
        raise InputError(f"model.preset is {model.preset}. {reason}, so remove model.preset.")
    return values


def for_reading(base: SavedModel) -> Defaults:
    """How the data are read for fine-tuning. Another package's reference energies need not be those of free atoms."""
    return {"data.reference_energies": "fit"} if began_elsewhere(base.origin) else {}


def for_the_data(config: Config, dataset: Dataset, base: SavedModel | None) -> Defaults:
    """The defaults that follow from the training frames, for the keys that the config leaves out."""
    is_built_in = not find_architecture(config.model.name).runs_users_code
    batch_size = batch_defaults.batch_size(dataset.train, is_built_in, is_new=base is None)
    batch = _left_out_by(config, {"training.batch_size": batch_size})
    config = with_defaults(config, batch)
    if base is None:
        values = _core_of_a_new_model(config) | _optimizer_of_a_new_model(config, dataset) | _loss(config, dataset)
        if is_built_in:
            values |= _rising_energy_weight(config, dataset) | _ridge(config, dataset.train)
    elif began_elsewhere(base.origin):
        values = _for_an_imported_model(config, dataset)
    else:  # a model forgets more at a higher rate, so this one does not rise with the batch
        values = _optimizer(config, dataset, _FINE_TUNING_RATES[config.optimizer.name]) | _loss(config, dataset)
    if base is not None:
        values["model.repulsive_core"] = base.recipe.core
    if not dataset.train.has(STRESS).any():
        del values["loss.stress"]
    if is_built_in:  # a user's network may have batch normalisation, which micro-batches would change
        values |= batch_defaults.memory_limit(config, dataset.train)
    values |= batch_defaults.memories(with_defaults(config, values))
    values = batch | _left_out_by(config, values)
    if not config.training.budget:  # or the epochs are not yet known
        values |= for_the_length(with_defaults(config, values), dataset.train)
    return values


def for_the_length(config: Config, train: FrameSet) -> Defaults:
    """The defaults that can be chosen only once the number of epochs is known."""
    steps = config.training.epochs * plan.steps_per_epoch(train, config.training.batch_size)
    longest_warmup = int(_LONGEST_WARMUP * steps)
    if longest_warmup >= config.schedule.warmup_steps:
        return {}
    return _left_out_by(config, {"schedule.warmup_steps": longest_warmup})


def _left_out_by(config: Config, values: Defaults) -> Defaults:
    """The values of those keys that the config does not set."""
    kept = {}
    for key, value in values.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            kept[key] = value
    return kept


def _core_of_a_new_model(config: Config) -> Defaults:
    if find_architecture(config.model.name).runs_users_code:
        return {"model.repulsive_core": config.model.zbl}
    return {}


def _optimizer_of_a_new_model(config: Config, dataset: Dataset) -> Defaults:
    return _optimizer(config, dataset, _RATES[config.optimizer.name], batch_defaults.rate_factor(config))


def _optimizer(config: Config, dataset: Dataset, usual_rate: float, rate_factor: float = 1.0) -> Defaults:
    values = {"optimizer.lr": _rounded(usual_rate * rate_factor)}
    if config.optimizer.name == "soap":  # whatever the frames and the batch, an epoch shrinks the weights alike
        usual_decay = 1 / max(len(dataset.train), 500)
        values["optimizer.weight_decay"] = _rounded(usual_decay * batch_defaults.growth(config) / rate_factor)
    return values


def _loss(config: Config, dataset: Dataset) -> Defaults:
    if config.loss.kind == "mae":
        return {"loss.energy": 1.0, "loss.stress": 1.0}
    if config.loss.kind == "mse":
        return {"loss.energy": 5.0, "loss.stress": 10.0}
    energy_weight = _rounded(max(5 * _evenness(dataset), 1))
    return {"loss.energy": energy_weight, "loss.stress": 10.0, "loss.huber_delta": _huber_delta(dataset)}


def _rising_energy_weight(config: Config, dataset: Dataset) -> Defaults:
    """A high weight gives good energies, but at a high learning rate their noise would keep the forces from falling."""
    has_own_balance = "energy" in config.loss.model_fields_set or config.second_stage.start is not None
    if config.loss.kind != "huber" or has_own_balance:
        return {}
    last = _rounded(min(max(2 * _LAST_ENERGY_WEIGHT * _evenness(dataset) ** 2, 1), _LAST_ENERGY_WEIGHT))
    return {"loss.energy": last, "schedule.first_energy_weight": _rounded(min(_FIRST_ENERGY_WEIGHT / last, 1))}


def _ridge(config: Config, train: FrameSet) -> Defaults:
    """Very hot cells are too noisy to be fitted exactly. Milder frames can be, and the penalty raises their errors."""
    is_as_measured = config.optimizer.name == "soap" and config.loss.kind == "huber"
    is_hot = (_typical_force(train) or 0) >= _HOT_FORCE
    if not (is_as_measured and is_hot and batch_defaults.is_mostly_material(train)):
        return {}
    atoms = int(train.column("atoms").sum())
    return {"optimizer.ridge": _rounded(_RIDGE * min(1, _MOST_ATOMS_WITH_FULL_RIDGE / atoms))}


def _huber_delta(dataset: Dataset) -> float:
    typical_error = _typical_force(dataset.train) or _energy_spread(dataset)
    return _rounded(max(0.3 * typical_error, 0.01))


def _evenness(dataset: Dataset) -> float:
    """1, or less if the energies spread far beyond the forces and their errors would drown the forces'.

    That happens among nearly relaxed frames of many compounds.
    """
    delta = _huber_delta(dataset)
    return delta / max(_energy_spread(dataset), delta)


def _energy_spread(dataset: Dataset) -> float:
    return max(head.residual_rms for head in dataset.statistics.heads.values())


def _for_an_imported_model(config: Config, dataset: Dataset) -> Defaults:
    """Adam learns the new frames fastest. Its steps are relative, since such a model's tensors differ tenfold."""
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
    return math.sqrt(frames.median_over_atoms(frames.column("force_squares") / frames.sizes(FORCES)))


def _rounded(value: float) -> float:
    """The value to two digits, which is short enough to read and the same on every CPU."""
    return float(f"{value:.2g}")
