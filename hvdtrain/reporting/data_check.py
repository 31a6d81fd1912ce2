"""The output of `hvdtrain check`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import run_warnings
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.speed_up import SpeedUp
from hvdtrain.data.statistics import HeadStatistics, Statistics
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.reporting.console import table
from hvdtrain.reporting.data_summary import keys_taken, log_dataset, replay_summary, split_summary
from hvdtrain.runtime.text import counted

log = logging.getLogger(__name__)

_MOST_FRAMES_NAMED = 10


def check_report(dataset: Dataset, config: Config, rank_counts: Sequence[int]) -> dict[str, dict[str, Any]]:
    """Return what is known of each split, as JSON. What holds for the whole run is under `train`."""
    shared = run_warnings.shared_frames(dataset)
    report = {}
    for name, frames in dataset.splits.items():
        # A validation fraction and an empty split share the training files, which are described once.
        has_files = name == "train" or frames.store is not dataset.train.store
        report[name] = split_summary(frames) | {
            "atoms_per_frame": _range(frames, "atoms"),
            "edges_per_frame": _range(frames, "edges"),
            "shared_with": {first: count for (first, second), count in shared.items() if second == name},
            "suspicious": _suspicious(frames, dataset.statistics),
            "findings": _findings(frames.store) if has_files else [],
            "left_out": _left_out(frames.store) if has_files else {"unconverged": 0, "lost_labels": 0},
            "taken_out": dataset.taken_out.get(name, 0),
        }
    references = {head: _references(statistics) for head, statistics in dataset.statistics.heads.items()}
    first_head = next(iter(references))
    speed_up = SpeedUp(dataset.train, config)
    report["train"] |= references[first_head] | {
        "keys": keys_taken(dataset),
        "references_by_head": references,
        "replay": replay_summary(dataset) if dataset.replay else None,
        "batch_size": config.training.batch_size,
        "balance": {ranks: speed_up.balance(ranks) for ranks in rank_counts},
        "useful_ranks": speed_up.useful_ranks(),
    }
    return report


def log_report(report: dict[str, dict[str, Any]], dataset: Dataset, config: Config) -> None:
    """Print what `check_report` has found."""
    log_dataset(dataset, config)
    rows = [["Split", "atoms per frame", "edges per frame", "mean eV/atom", "RMS eV/Å"]]
    rows += [_split_row(name, split) for name, split in report.items() if split["frames"]]
    log.info("\n%s", table(rows))
    log.info("Elements: %s.", " ".join(report["train"]["elements"]))
    for name, split in report.items():
        for problem, frames in split["suspicious"].items():
            log.info("In %s, with %s:\n  %s", name, problem, "\n  ".join(frames["first"]))
    balance = report["train"]["balance"]
    shares = ", ".join(f"{share:.0%} on {ranks} ranks" for ranks, share in balance.items())
    log.info("With batches of %d, ranks would be busy %s.", config.training.batch_size, shares)
    useful_ranks = counted(report["train"]["useful_ranks"], "rank")
    log.info("Up to %s would pay. More need a larger training.batch_size.", useful_ranks)


def _split_row(name: str, split: dict[str, Any]) -> list[Any]:
    sizes = ["{min:,} to {max:,}".format(**split[key]) for key in ("atoms_per_frame", "edges_per_frame")]
    means = [f"{mean:.4f}" if mean else mean for mean in (split["energy_per_atom_mean"], split["forces_rms"])]
    return [name, *sizes, *means]


def _suspicious(frames: FrameSet, statistics: Statistics) -> dict[str, dict[str, Any]]:
    """Return for each problem how many frames have it, and where the first of them are."""
    problems = {}
    for problem, rows in run_warnings.suspicious_frames(frames, statistics).items():
        places = [frames.store.locate(row) for row in rows[:_MOST_FRAMES_NAMED]]
        problems[problem] = {"frames": len(rows), "first": places}
    return problems


def _references(statistics: HeadStatistics) -> dict[str, Any]:
    return {
        "reference_energies": dict(zip(statistics.elements, statistics.reference_energies, strict=True)),
        "reference_residual_rms": statistics.residual_rms,
    }


def _findings(store: Store) -> list[dict[str, Any]]:
    return [
        {
            "file": str(path),
            "kind": finding.kind.name.lower(),
            "labels": list(finding.labels),
            "frames": frames,
            "text": finding.about(frames),
        }
        for path, finding, frames in store.findings()
    ]


def _left_out(store: Store) -> dict[str, int]:
    unconverged = 0 if store.keeps_unconverged else int(store.index["unconverged"].sum())
    return {"unconverged": unconverged, "lost_labels": int(store.index["lost_labels"].sum())}


def _range(frames: FrameSet, column: str) -> dict[str, int] | None:
    if not len(frames):
        return None
    values = frames.column(column)
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}
