"""The defaults that depend on the data, on the model to start from, or on other keys. A checkpoint records them."""

from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.models.recipe import find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import STRESS
from hvdtrain.training.origin import began_elsewhere

# docs/performance.md and docs/fine-tuning.md have the measurements.
_RATES = {"adam": 0.03, "adamw": 0.03, "muon": 0.01, "soap": 0.05}
_FINE_TUNING_RATES = {"adam": 0.005, "adamw": 0.005, "muon": 0.007, "soap": 0.005}
_STRESS_WEIGHT = 10.0


def for_reading(base: SavedModel) -> dict[str, Any]:
    """Another package's reference energies need not be those of isolated atoms."""
    return {"data.reference_energies": "fit"} if began_elsewhere(base.origin) else {}


def chosen_defaults(config: Config, dataset: Dataset, base: SavedModel | None) -> dict[str, Any]:
    """By dotted key, for the keys that the config leaves out."""
    if base is not None and began_elsewhere(base.origin):
        values = _for_an_imported_model(config)
    else:
        values = _for_our_models(config, dataset)
    if base is not None:
        values["model.repulsive_core"] = base.recipe.core
    elif find_architecture(config.model.name).runs_users_code:
        values["model.repulsive_core"] = config.model.zbl
    if not dataset.train.has(STRESS).any():
        del values["loss.stress"]
    keys = {key: key.split(".") for key in values}
    return {key: values[key] for key, (part, own) in keys.items() if own not in getattr(config, part).model_fields_set}


def _for_our_models(config: Config, dataset: Dataset) -> dict[str, Any]:
    return {"optimizer.lr": _RATES[config.optimizer.name], "loss.stress": _STRESS_WEIGHT}


def _for_an_imported_model(config: Config) -> dict[str, Any]:
    """Its tensors differ tenfold in size. Adam learns the new frames fastest, but with replay it forgets more."""
    usual = "soap" if config.replay.files else "adam"
    name = config.optimizer.name if "name" in config.optimizer.model_fields_set else usual
    optimizer = {"name": name, "lr": _FINE_TUNING_RATES[name], "relative": True, "weight_decay": 0.0}
    loss = {"loss.kind": "mae", "loss.energy": 1.0, "loss.stress": 1.0}
    return {f"optimizer.{key}": value for key, value in optimizer.items()} | loss | {"training.batch_size": 10}
