"""The settings for reading data that a model keeps, and that `evaluate` and `select` take from it.

They say which labels the model stands for: the names of the keys, and which files belong to which head. Units and the
elements of numbered types describe only the training files, and would silently misread any other.
"""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def inheritable(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a model keeps, from a config's `data` or from what an older model has stored of it."""
    settings = {name: data[name] for name in ("keys", "use_head_key", "use_charge_and_spin") if name in data}
    settings["per_file"] = {}
    for pattern, entry in data.get("per_file", {}).items():
        kept = {name: entry[name] for name in ("keys", "head") if entry.get(name)}
        if kept and _is_within_project(pattern):
            settings["per_file"][pattern] = kept
    return settings


def _is_within_project(pattern: str) -> bool:
    """Whether a pattern is free of the training machine's folders, which a shared model must not reveal."""
    path = PurePath(pattern)
    return not (path.is_absolute() or pattern.startswith("~") or ".." in path.parts)
