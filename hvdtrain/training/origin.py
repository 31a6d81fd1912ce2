"""Where a trained model came from, as its file records it."""

import json
from collections.abc import Mapping
from typing import Any

from hvdtrain import __version__
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet, digest


def origin_of_run(dataset: Dataset, started_from: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "hvdtrain": __version__,
        "training_files": _files(dataset.train),
        "validation_files": _files(dataset.validation),
        "replay_files": _files(dataset.replay) if dataset.replay else [],
        "started_from": started_from,
    }


def validation_errors(details: str | None) -> dict[str, Any] | None:
    """From the content of validation.json."""
    found = json.loads(details or "{}")
    return {
        k: v for k, v in found.items() if k in ("epoch", "frames", "heads") or k.endswith(("_mae", "_rmse"))
    } or None


def began_elsewhere(origin: Mapping[str, Any]) -> bool:
    """Whether the first model of its line was imported."""
    return began_elsewhere(earlier["origin"]) if (earlier := origin.get("started_from")) else "source" in origin


def _files(frames: FrameSet) -> list[dict[str, Any]]:
    """By name alone: a model is passed on, and its folders are nobody's business."""
    files = []
    for path, own in frames.by_file():
        blocks = frames.store.hashes[frames.store.file_of(own.rows[0])]
        content = {"sha256": blocks[0]} if len(blocks) == 1 else {"sha256_of_blocks": digest(blocks)}
        files.append({"file": path.name, "frames": len(own)} | content)
    return files
