"""Checkpoints of earlier releases, brought up to date a version at a time.

A migration spells out the old layout and the old values, and imports none, since today's may change.
When a new config key's default changes what a run does, a migration gives `defaults` the value that does not.
"""

from pathlib import PurePath
from typing import Any

import numpy as np

from hvdtrain.models.saving import model_from_2, recipe_from_1, recipe_from_3, recipe_from_4, weights_from_3
from hvdtrain.runtime.formats import Format

_DEFAULTS_1: dict[str, dict[str, Any]] = {
    "": {"seed": 0, "dtype": "float32", "device": "auto"},
    "data.": {"validation": 0.1, "keep_unconverged": True},
    "model.": {"name": "nequip", "cutoff": 5.0, "layers": 4, "l_max": 2, "features": 32, "parity": False}
    | {"radial_hidden": [64, 64], "radial_basis": 8, "kernels": "auto", "zbl": False}
    | {"radial_knots": None, "self_connections": None},
    "loss.": {"energy": 1.0, "forces": 1.0, "stress": 0.0, "kind": "mse", "huber_delta": 0.01},
    "optimizer.": {"name": "adam", "lr": 0.03, "weight_decay": 0.0},
    "schedule.": {"name": "cosine", "warmup_steps": 20, "floor": 0.001, "factor": 0.5, "patience": 10},
    "training.": {"batch_size": 10, "epochs": 100, "patience": None, "ema_decay": 0.99, "clip_norm": 0.05}
    | {"checkpoint_every": "10m", "keep_checkpoints": 3},
    "second_stage.": {"start": None},
    "cluster.": {"timeout": "10m", "time_margin": "2m"},
}
_MACE_DEFAULTS_1 = {"model.layers": 2, "model.l_max": 1, "model.radial_hidden": [64, 64, 64]}


def _from_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 records the defaults, the labels' size and validation.json, and keeps the running errors as sums."""
    defaults = {section + key: value for section, keys in _DEFAULTS_1.items() for key, value in keys.items()}
    if state["recipe"]["name"] == "mace":
        defaults |= _MACE_DEFAULTS_1

    # Rows: frames, energy, stress, then forces by element. Columns: absolute, square, penalty, not finite.
    means, counts = (tensor.numpy() for tensor in state["metrics"])
    sums = np.zeros((3 + len(state["recipe"]["elements"]), 4))
    sums[: len(counts)] = np.column_stack(
        [counts[:, 0], np.where(means[:, 3:] > 0, np.nan, means[:, :3] * counts[:, :3])]
    )
    totals = {"frames": sums[:1, 0], "energy": sums[1:2], "stress": sums[2:3], "forces": sums[3:].sum(0, keepdims=True)}
    metrics = {"all": totals, "elements": {"forces": sums[3:]}}

    fine_tuned = state["config"]["model"]["init_from"] is not None
    # A new model's scale was the training frames' force RMS, which is all that shows how their labels were read.
    labels = {} if fine_tuned else {"forces_rms": state["weights"]["scale"].item()}
    data = {name: split | {"labels": labels if name == "train" else {}} for name, split in state["data"].items()}
    added = {"defaults": defaults, "fine_tuned": fine_tuned, "validation": None}
    return state | added | {"data": data, "metrics": metrics, "recipe": recipe_from_1(state["recipe"])}


def _from_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 3 has heads, replay, a budget, the core and the model's origin. Earlier runs ignored the frames' `head`
    key, and drew their validation frames by `seed`."""
    recipe, best_weights = state["recipe"], state["best_weights"]
    old_defaults = {"data.use_head_key": False, "data.split_seed": None, "model.repulsive_core": False}
    started_from = None
    if state["fine_tuned"]:
        started_from = {"file": PurePath(state["config"]["model"]["init_from"] or "").name, "origin": {}}
    added = {
        "best_weights": best_weights and model_from_2(recipe, best_weights)["weights"],
        "defaults": state["defaults"] | old_defaults,
        "budget": None,
        "started_from": started_from,
        "replay": None,
    }
    return state | model_from_2(recipe, state["weights"]) | added


def _from_3(state: dict[str, Any]) -> dict[str, Any]:
    """Version 4 reads and splits data by other rules, cuts large tensors into blocks, has a floor for each pair of
    elements, and records caveats."""
    best, fine_tuned = state["best_weights"], state["fine_tuned"]
    return state | {
        "defaults": state["defaults"] | {"data.old_rules": True, "model.preset": None, "optimizer.blocks": 1},
        "seen_before": {"fingerprints": np.zeros(0, np.int32), "old_files": []},
        "kept_for_test": np.zeros(0, np.int64),
        # A run finds the caveats of its own frames again, but not those of the model that it started from.
        "recipe": recipe_from_3(state["recipe"], fine_tuned, lacks_caveats=fine_tuned),
        "weights": weights_from_3(state["weights"]),
        "best_weights": best and weights_from_3(best),
    }


def _from_4(state: dict[str, Any]) -> dict[str, Any]:
    """Version 5 has charges and spins, which earlier runs ignored."""
    replay = state["replay"]
    if replay:
        replay = replay | {"state": np.tile([np.inf, np.inf, 1], (len(replay["atoms"]), 1))}
    defaults = state["defaults"] | {"data.use_charge_and_spin": False}
    return state | {"recipe": recipe_from_4(state["recipe"]), "replay": replay, "defaults": defaults}


def _from_5(state: dict[str, Any]) -> dict[str, Any]:
    """Version 6 limits the length of SOAP's steps."""
    return state | {"defaults": state["defaults"] | {"optimizer.largest_step": None}}


CHECKPOINT = Format("hvdtrain-checkpoint", (_from_1, _from_2, _from_3, _from_4, _from_5))
