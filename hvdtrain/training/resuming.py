"""Whether a checkpoint belongs to the run that a config describes."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import groupby
from typing import Any

from hvdtrain.config.loading import all_keys, as_dict, is_section
from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.sources import head_for, settings_for, weight_for
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import InputError

# These decide where, how fast or how long a run goes. Data is compared by content, so its files may move.
_MAY_CHANGE = (
    "output",
    "device",
    "cluster",
    "logging",
    "data.train",
    "data.test",
    "data.cache",
    "data.skip_unreadable",  # the frames that remain are compared
    "data.per_file",  # its effect on each file is compared instead
    "model.kernels",
    "model.init_from",
    "model.init_head",
    "training.epochs",
    "training.budget",  # it has had its effect
    "training.patience",
    "training.max_edges",
    "training.split_above",
    "training.max_time",
    "training.checkpoint_every",
    "training.keep_checkpoints",
)


def run_identity(config: Config, dataset: Dataset) -> dict[str, Any]:
    data = {
        name: {
            "digest": split.store.digest,
            "frames": len(split),
            "labels": _labels(split),
            "reading": _reading(split, config),
            "first_file": str(split.store.paths[0]),
        }
        for name, split in (("train", dataset.train), ("validation", dataset.validation))
    }
    return {"config": as_dict(config), "data": data}


def _labels(split: FrameSet) -> dict[str, float]:
    """Shows if a later reader makes other labels of the same files."""
    sizes = {"forces_rms": split.force_rms() or 0.0, "energy_sum": float(split.column("energy").sum())}
    return {name: size for name, size in sizes.items() if abs(size) > 1e-6}


def _reading(split: FrameSet, config: Config) -> list[list[Any]]:
    """The keys, units, heads and weights of the split's files, each with how many files in a row have them."""
    settings = (
        settings_for(path, config.data).model_dump(exclude_defaults=True)
        | ({"head": head} if (head := head_for(path, config.data)) else {})
        | ({"weight": weight} if (weight := weight_for(path, config.data)) != 1 else {})
        for path in split.store.paths
    )
    return [[same, len(list(files))] for same, files in groupby(settings)]


def require_same_config(saved: Mapping[str, Any], config: Config, defaults: Mapping[str, Any]) -> None:
    changes = []
    now = as_dict(config)
    for path, field in all_keys():
        name = ".".join(path)
        if is_section(field) or name in _MAY_CHANGE or path[0] in _MAY_CHANGE:
            continue
        # A key that is newer than the checkpoint had its default.
        old = reduce(lambda section, key: section.get(key, {}), path[:-1], saved["config"]).get(
            path[-1], defaults.get(name)
        )
        new: Any = reduce(lambda section, key: section[key], path, now)
        both_files = name == "data.validation" and isinstance(old, list) and isinstance(new, list)
        # Replayed frames are in the checkpoint, so their files may move or go.
        if old != new and not both_files and not (name == "replay.files" and old and new):
            changes.append(f"{name} is {new} now but was {old}")
    if changes:
        raise _refusal(config, "; ".join(changes))


def require_same_data(saved: Mapping[str, Any], config: Config, dataset: Dataset) -> None:
    for name, new in run_identity(config, dataset)["data"].items():
        old = saved["data"][name]
        if old["digest"] != new["digest"]:
            raise _refusal(
                config,
                f"the content of data.{name} has changed, from {old['frames']} frames ({old['first_file']}) to "
                f"{new['frames']} ({new['first_file']})",
            )
        if old["reading"] != new["reading"]:
            now, then = (" and ".join(f"{count} with {how}" for how, count in side["reading"]) for side in (new, old))
            raise _refusal(config, f"data.per_file now reads the files of data.{name} as {now}, but read {then}")
        sizes = [(size, new["labels"].get(key, size)) for key, size in old["labels"].items()]
        if old["frames"] != new["frames"] or not all(math.isclose(*pair, rel_tol=1e-6) for pair in sizes):
            raise InputError(
                f"Cannot resume the run in {config.output}: the files of data.{name} are the same, but they now give "
                f"other frames or labels ({new['frames']} frames, and {old['frames']} before), so the run began on "
                "misread data. Choose another output, and set model.init_from to keep what the model has learnt."
            )


def _refusal(config: Config, problem: str) -> InputError:
    return InputError(
        f"Cannot resume the run in {config.output}: {problem}. Undo that, or choose another output for a new run."
    )
