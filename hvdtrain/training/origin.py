"""Where a trained model came from, as its file records it."""

import json
from collections.abc import Mapping
from typing import Any

from hvdtrain import __version__
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet, digest


def origin_of_run(dataset: Dataset, started_from: dict[str, Any] | None) -> dict[str, Any]:
    """The origin of a run's model, apart from its validation errors."""
    return {
        "hvdtrain": __version__,
        "training_files": _files(dataset.train),
        "validation_files": _files(dataset.validation),
        "replay_files": _files(dataset.replay) if dataset.replay else [],
        "started_from": started_from,
    }


def validation_errors(validation_json: str | None) -> dict[str, Any] | None:
    """The part of validation.json that a model file keeps, or None if there was no validation."""
    if validation_json is None:
        return None
    details = json.loads(validation_json)
    return {key: value for key, value in details.items() if _is_kept(key)}


def began_elsewhere(origin: Mapping[str, Any]) -> bool:
    """Whether a model was imported from another package, or descends from one that was."""
    while origin.get("started_from"):
        origin = origin["started_from"]["origin"]
    return "source" in origin


def _is_kept(key: str) -> bool:
    return key in ("epoch", "frames", "heads") or key.endswith(("_mae", "_rmse"))


def _files(frames: FrameSet) -> list[dict[str, Any]]:
    """The frames' files by name and hash. A model is passed on, and its folders are nobody's business."""
    files = []
    for path, in_file in frames.by_file():
        blocks = frames.store.hashes[frames.store.file_of(in_file.rows[0])]
        content = {"sha256": blocks[0]} if len(blocks) == 1 else {"sha256_of_blocks": digest(blocks)}
        files.append({"file": path.name, "frames": len(in_file)} | content)
    return files
