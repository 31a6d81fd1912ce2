"""The output of `hvdtrain check`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import diagnosis, plan
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.findings import findings_in
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.reporting.console import table
from hvdtrain.reporting.data_summary import keys_taken, log_dataset, replay_summary, split_summary

log = logging.getLogger(__name__)

_MOST_FRAMES_NAMED = 10
_POOR_BALANCE = 0.8


def check_report(dataset: Dataset, config: Config, rank_counts: Sequence[int]) -> dict[str, dict[str, Any]]:
    statistics, shared = dataset.statistics, diagnosis.shared_frames(dataset)
    report = {}
    for name, frames in dataset.splits.items():
        suspicious = diagnosis.suspicious_frames(frames, statistics)
        report[name] = split_summary(frames) | {
            "atoms_per_frame": _range(frames, "atoms"),
            "edges_per_frame": _range(frames, "edges"),
            "shared_with": {first: count for (first, second), count in shared.items() if second == name},
            "suspicious": {
                problem: {"frames": len(rows), "first": [frames.store.locate(row) for row in rows[:_MOST_FRAMES_NAMED]]}
                for problem, rows in suspicious.items()
            },
        }
        # A validation fraction and an empty split share the training files, which are described once.
        has_files = name == "train" or frames.store is not dataset.train.store
        report[name]["findings"] = _findings(frames.store) if has_files else []
        report[name]["left_out"] = _left_out(frames.store) if has_files else {"unconverged": 0, "lost_labels": 0}
        report[name]["taken_out"] = dataset.taken_out.get(name, 0)
    references = {
        head: {
            "reference_energies": dict(zip(own.elements, own.reference_energies, strict=True)),
            "reference_residual_rms": own.residual_rms,
        }
        for head, own in statistics.heads.items()
    }
    report["train"] |= next(iter(references.values())) | {
        "keys": keys_taken(dataset),
        "references_by_head": references,
        "replay": replay_summary(dataset) if dataset.replay else None,
        "balance": {n: plan.balance(dataset.train, config.training.batch_size, config.seed, n) for n in rank_counts},
    }
    return report


def log_report(report: dict[str, dict[str, Any]], dataset: Dataset, config: Config) -> None:
    log_dataset(dataset, config)
    rows = [["Split", "atoms per frame", "edges per frame", "mean eV/atom", "RMS eV/Å"]]
    for name, split in report.items():
        if split["frames"]:
            sizes = ("{min:,} to {max:,}".format(**split[key]) for key in ("atoms_per_frame", "edges_per_frame"))
            means = (split[key] and f"{split[key]:.4f}" for key in ("energy_per_atom_mean", "forces_rms"))
            rows.append([name, *sizes, *means])
    log.info("\n%s", table(rows))
    log.info("Elements: %s.", " ".join(report["train"]["elements"]))
    for name, split in report.items():
        for problem, found in split["suspicious"].items():
            log.info("In %s, with %s:\n  %s", name, problem, "\n  ".join(found["first"]))
    balance = report["train"]["balance"]
    shares = ", ".join(f"{share:.0%} on {ranks} ranks" for ranks, share in balance.items())
    advice = " A larger training.batch_size balances better." if min(balance.values()) < _POOR_BALANCE else ""
    log.info("With batches of %d, ranks would be busy %s.%s", config.training.batch_size, shares, advice)


def _findings(store: Store) -> list[dict[str, Any]]:
    entries = []
    for path, notes in zip(store.paths, store.notes, strict=True):
        for finding, frames in findings_in(notes).items():
            entries.append(
                {
                    "file": str(path),
                    "kind": finding.kind.name.lower(),
                    "labels": list(finding.labels),
                    "frames": frames,
                    "text": finding.about(frames),
                }
            )
    return entries


def _left_out(store: Store) -> dict[str, int]:
    unconverged = 0 if store.keeps_unconverged else int(store.index["unconverged"].sum())
    return {"unconverged": unconverged, "lost_labels": int(store.index["lost_labels"].sum())}


def _range(frames: FrameSet, column: str) -> dict[str, int] | None:
    values = frames.column(column)
    return (
        {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())} if len(values) else None
    )
