"""Warnings about a run's data as a whole: its splits, its reference energies and single frames that stand out."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.diagnosis import about_files, first_few
from hvdtrain.data.plausibility import median
from hvdtrain.data.reading.sources import matches
from hvdtrain.data.states import ignored_differences
from hvdtrain.data.statistics import Statistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.text import counted

_LARGEST_BINDING_ENERGY = 15.0  # eV/atom
# Limits for single frames.
_CLOSE_PAIR = 0.5  # Å
_LARGE_FORCE = 100.0  # eV/Å
_ENERGY_OUTLIER = 2.0  # eV/atom from the median, and also ten times the usual deviation


def warnings_about(dataset: Dataset, config: Config) -> Iterator[str]:
    """Yield all warnings about a run's data, those about its files first."""
    statistics = dataset.statistics
    yield from about_files(dataset.stores, config.data)
    yield from _about_ignored_settings(dataset, config)
    for name in ignored_differences(dataset.train):
        yield f"The frames differ in {name}, which this run ignores, so it blends the states of one structure."
    for head in statistics.heads:
        prefix = f"Head {head}: " if len(statistics.heads) > 1 else ""
        for warning in _about_references(statistics, head, fine_tuning=bool(config.model.init_from)):
            yield prefix + warning
    yield from _about_splits(dataset, config)
    for name, frames in dataset.splits.items():
        for problem, rows in suspicious_frames(frames, statistics).items():
            yield f"Found {counted(len(rows), f'{name} frame')} with {problem}, first {frames.store.locate(rows[0])}."


def _about_ignored_settings(dataset: Dataset, config: Config) -> Iterator[str]:
    if config.data.old_rules:  # a newer run is refused for such a pattern
        paths = list(dataset.replay.store.paths) if dataset.replay else []
        for store in dataset.stores:
            paths += store.paths
        for pattern in config.data.per_file:
            if not any(matches(path, pattern) for path in paths):
                yield f"data.per_file has the pattern {pattern}, which matches no file."
    keys = [key or "none" for key in dataset.train.store.head_keys]
    if len(keys) > 1 and not config.data.use_head_key:
        yield (
            f"The frames differ in their `head` key ({first_few(keys, ', ')}), which this "
            "run ignores, so it may blend levels of theory. A new run with data.use_head_key: true keeps them apart."
        )


def _about_splits(dataset: Dataset, config: Config) -> Iterator[str]:
    if isinstance(config.data.validation, float) and config.data.validation and not len(dataset.validation):
        yield "No frame can be spared for validation, since the model needs them all or has been trained on them."
    if dataset.taken_out.get("train"):
        frames = counted(dataset.taken_out["train"], "frame")
        yield f"Taken out of training, since data.test or data.validation has them too: {frames}."
    if dataset.taken_out.get("validation"):
        frames = counted(dataset.taken_out["validation"], "frame")
        yield f"Taken out of validation, since data.train has them too: {frames}."
    if dataset.taken_out.get("test"):
        frames = counted(dataset.taken_out["test"], "frame")
        yield f"Taken out of the test, since the run began with them in data.train: {frames}."
    for (first, second), count in shared_frames(dataset).items():
        if count:
            yield f"{count:,} {second} frames are also in {first}, so their errors will look too good."


def _about_references(statistics: Statistics, head: str, fine_tuning: bool) -> Iterator[str]:
    of_head = statistics.heads[head]
    if of_head.residual_rms > _LARGEST_BINDING_ENERGY:
        yield (
            f"The reference energies are far from the data: they leave {of_head.residual_rms:,.0f} eV/atom (RMS) "
            "for the model to learn. Check that all files and references share a level of theory and data.units, "
            "or set data.reference_energies: fit."
        )
    if of_head.undetermined and not fine_tuning:
        yield (
            "The compositions of the training frames do not determine the reference energies of "
            f"{', '.join(of_head.undetermined)}. The fitted values suit these compositions, but energies of others, "
            "and so of reactions, can be far off. If you need those, give data.reference_energies."
        )
    absent = [symbol for symbol in statistics.elements if symbol not in of_head.elements]
    if absent and not fine_tuning:
        yield (
            f"No training frame has {', '.join(absent)}, so those reference energies are another head's, and energies "
            "with those elements can be far off. If you need them, give data.reference_energies."
        )


def shared_frames(dataset: Dataset) -> dict[tuple[str, str], int]:
    """Return for each two splits how many frames of the later one are in the earlier one too."""
    counts = {}
    for first, second in combinations(dataset.splits, 2):
        counts[first, second] = int(dataset.splits[second].is_among(dataset.splits[first]).sum())
    return counts


def suspicious_frames(frames: FrameSet, statistics: Statistics) -> dict[str, np.ndarray]:
    """Return the rows of the frames that have each problem, for the problems that some frame has."""
    rows_by_problem = {
        f"atoms closer than {_CLOSE_PAIR} Å": frames.rows[frames.column("closest_pair") < _CLOSE_PAIR],
        f"a force over {_LARGE_FORCE:.0f} eV/Å": frames.rows[frames.column("largest_force") > _LARGE_FORCE],
        "no two atoms within the cutoff": frames.rows[frames.column("edges") == 0],
        "no label": frames.rows[~frames.column("labelled").any(axis=1)],
        "an energy far from the others'": _energy_outliers(frames, statistics),
    }
    return {problem: rows for problem, rows in rows_by_problem.items() if len(rows)}


def _energy_outliers(frames: FrameSet, statistics: Statistics) -> np.ndarray:
    outliers = [frames.rows[:0]]
    for head, of_head in frames.by_head().items():
        labelled, residuals = statistics.residuals(of_head, head)
        deviations = np.abs(residuals - median(residuals))
        outliers.append(labelled.rows[deviations > max(_ENERGY_OUTLIER, 10 * median(deviations))])
    return np.sort(np.concatenate(outliers))
