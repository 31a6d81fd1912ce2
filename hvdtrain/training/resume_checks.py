"""Checking that a checkpoint belongs to the run that a config describes."""

import math
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.sources import head_for, settings_for, weight_for
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import InputError
from hvdtrain.training.config_values import is_among, values_by_key, values_in
from hvdtrain.training.folder.layout import RunIdentity, SplitSummary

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


def require_same_config(saved: RunIdentity, config: Config, defaults: Mapping[str, Any]) -> None:
    """Refuse a config that would change the run's result. A key that is newer than the run had its default."""
    old_values = dict(defaults) | values_in(saved["config"])
    changes = []
    for key, new in values_by_key(config).items():
        old = old_values.get(key)
        if old != new and not _may_change(key, old, new):
            changes.append(f"{key} is {new} now but was {old}")
    if changes:
        raise _refusal(config, "; ".join(changes))


def require_same_data(saved: RunIdentity, config: Config, dataset: Dataset) -> None:
    """Refuse training or validation frames other than those that the run began with."""
    for name, new in describe_data(config, dataset).items():
        old = saved["data"][name]
        if old["digest"] != new["digest"]:
            raise _refusal(
                config,
                f"the content of data.{name} has changed, from {old['frames']} frames ({old['first_file']}) to "
                f"{new['frames']} ({new['first_file']})",
            )
        if old["reading"] != new["reading"]:
            now, then = _reading_in_words(new), _reading_in_words(old)
            raise _refusal(config, f"data.per_file now reads the files of data.{name} as {now}, but read {then}")
        if old["frames"] != new["frames"] or not _have_same_labels(old, new):
            raise InputError(
                f"Cannot resume the run in {config.output}: the files of data.{name} are the same, but they now give "
                f"other frames or labels ({new['frames']} frames, and {old['frames']} before), so the run began on "
                "misread data. Choose another output, and set model.init_from to keep what the model has learnt."
            )


def describe_data(config: Config, dataset: Dataset) -> dict[str, SplitSummary]:
    """What a checkpoint records of the training and the validation frames."""
    return {"train": _summary(dataset.train, config), "validation": _summary(dataset.validation, config)}


def _may_change(key: str, old: Any, new: Any) -> bool:
    if key == "data.validation":  # its files may move
        return isinstance(old, list) and isinstance(new, list)
    if key == "replay.files":  # the replayed frames are in the checkpoint, so their files may move or go
        return bool(old and new)
    return is_among(key, _MAY_CHANGE)


def _summary(split: FrameSet, config: Config) -> SplitSummary:
    sizes = {"forces_rms": split.force_rms() or 0.0, "energy_sum": float(split.column("energy").sum())}
    settings = (_settings_of(path, config) for path in split.store.paths)
    return SplitSummary(
        digest=split.store.digest,
        frames=len(split),
        labels={name: size for name, size in sizes.items() if abs(size) > 1e-6},
        reading=[[shared, len(list(files))] for shared, files in groupby(settings)],
        first_file=str(split.store.paths[0]),
    )


def _settings_of(path: Path, config: Config) -> dict[str, Any]:
    """The keys, units, head and weight of one file, as far as they are not the defaults."""
    settings = settings_for(path, config.data).model_dump(exclude_defaults=True)
    head = head_for(path, config.data)
    if head:
        settings["head"] = head
    weight = weight_for(path, config.data)
    if weight != 1:
        settings["weight"] = weight
    return settings


def _have_same_labels(old: SplitSummary, new: SplitSummary) -> bool:
    return all(math.isclose(size, new["labels"].get(name, size), rel_tol=1e-6) for name, size in old["labels"].items())


def _reading_in_words(split: SplitSummary) -> str:
    return " and ".join(f"{count} with {settings}" for settings, count in split["reading"])


def _refusal(config: Config, problem: str) -> InputError:
    return InputError(
        f"Cannot resume the run in {config.output}: {problem}. Undo that, or choose another output for a new run."
    )
