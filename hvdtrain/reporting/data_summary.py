"""What was understood of the data, for the log and for `hvdtrain check`."""

import logging
import re
from collections import defaultdict
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import Config, UnitsConfig
from hvdtrain.data.batches import species_table
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS, STATE_KEYS
from hvdtrain.data.run_warnings import warnings_about
from hvdtrain.data.states import describe_all
from hvdtrain.data.statistics import FITTED, HeadStatistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.reporting.console import table
from hvdtrain.runtime.text import counted
from hvdtrain.targets import DEFAULT_HEAD, ENERGY, STRESS, TARGETS

log = logging.getLogger(__name__)

_LIKE_A_LABEL = re.compile("(energ|force|stress|virial)(?!.*(unit|weight))")


def split_summary(frames: FrameSet) -> dict[str, Any]:
    """Return the sizes of a split, its elements and heads, and the means of its labels, as JSON."""
    with_energy = frames.having(ENERGY)
    with_stress = frames.having(STRESS)
    per_atom = with_energy.column("energy") / with_energy.column("atoms")
    stress = np.sum([chunk.column("stress").sum(axis=0) for chunk in with_stress.chunks()], axis=0)
    return {
        "frames": len(frames),
        "atoms": int(frames.column("atoms").sum()),
        "edges": int(frames.column("edges").sum()),
        "elements": [chemical_symbols[number] for number in frames.first_frames_by_element()],
        "heads": {head: len(of_head) for head, of_head in frames.by_head().items()},
        "labelled": {target.name: int(frames.has(target).sum()) for target in TARGETS},
        "energy_per_atom_mean": float(per_atom.mean()) if len(per_atom) else None,
        "forces_rms": frames.force_rms(),
        "stress_mean": (stress / len(with_stress)).tolist() if len(with_stress) else None,
    }


def keys_taken(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Return for each label the keys that it came from, and in how many frames."""
    taken = {label: dict(dataset.noted(label)) for label in (*CONVENTIONAL_KEYS, *STATE_KEYS)}
    return {label: counts for label, counts in taken.items() if counts}


def log_dataset(dataset: Dataset, config: Config) -> None:
    """Print the splits' sizes, the keys and units that were read, the reference energies and all warnings."""
    log.info("%s", _size_table(dataset))
    _log_keys(dataset)
    _log_units(dataset, config)
    heads = dataset.statistics.heads
    for head, statistics in heads.items():
        prefix = f"Head {head}: " if len(heads) > 1 else ""
        _log_references(statistics, prefix, fine_tuning=bool(config.model.init_from))
        if len(statistics.states) > 1:
            log.info("%sThe model takes the charge and spin as inputs: %s.", prefix, describe_all(statistics.states))
    if dataset.replay:
        summary = replay_summary(dataset)
        log.info(
            "Replay: %s, of which %d have elements of data.train. Each step takes %d.",
            counted(summary["frames"], "frame"),
            summary["with_training_elements"],
            min(config.replay.batch_size, len(dataset.replay)),
        )
    if not config.loss.stress and dataset.train.has(STRESS).any():
        log.info("The frames have stress, which is measured but not learnt, since loss.stress is 0.")
    for warning in warnings_about(dataset, config):
        log.warning("%s", warning)


def replay_summary(dataset: Dataset) -> dict[str, int]:
    """Return how many frames are replayed, and how many of them have an element of the training frames."""
    assert dataset.replay is not None
    wanted = species_table(dataset.statistics.elements) >= 0
    related = sum(int(counts[:, wanted].any(axis=1).sum()) for _, counts in dataset.replay.compositions())
    return {"frames": len(dataset.replay), "with_training_elements": related}


def _size_table(dataset: Dataset) -> str:
    """Return a table with a row for each split that has frames, and for each of its heads if any is named."""
    rows = [["Split", "frames", "atoms", "edges", *(f"with {target.name}" for target in TARGETS)]]
    has_named_heads = list(dataset.statistics.heads) != [DEFAULT_HEAD]
    for name, split in dataset.splits.items():
        if len(split):
            rows.append(_size_row(name, split))
        if has_named_heads:
            rows += [_size_row(f"  head {head}", frames) for head, frames in split.by_head().items()]
    return table(rows)


def _size_row(title: str, frames: FrameSet) -> list[str]:
    counts = [len(frames), frames.column("atoms").sum(), frames.column("edges").sum()]
    counts += [frames.has(target).sum() for target in TARGETS]
    return [title, *(f"{count:,}" for count in counts)]


def _log_keys(dataset: Dataset) -> None:
    """Print the keys that the labels came from, and those that look like labels but were not used."""
    taken = keys_taken(dataset)
    log.info("Keys: %s.", ", ".join(f"{label} from {' and '.join(keys)}" for label, keys in taken.items()))
    unused = set(dataset.noted("present")).difference(*taken.values())
    like_labels = sorted(key for key in unused if _LIKE_A_LABEL.search(key.lower()))
    if like_labels:
        log.info("Also present, and not used: %s. data.keys chooses.", ", ".join(like_labels))


def _log_units(dataset: Dataset, config: Config) -> None:
    log.info("Units, where neither the format nor the file fixes them: %s.", _describe_units(config.data.units))
    stated = dataset.noted("units")
    if stated:
        log.info("Some files have units of their own, which are followed: %s.", ", ".join(stated))
    for pattern, settings in config.data.per_file.items():
        if settings.units != UnitsConfig():
            log.info("Units of %s: %s.", pattern, _describe_units(settings.units))


def _log_references(head: HeadStatistics, prefix: str, fine_tuning: bool) -> None:
    by_source = defaultdict(list)
    for symbol, energy, source in zip(head.elements, head.reference_energies, head.reference_sources, strict=True):
        if source != FITTED or not fine_tuning:  # fine-tuning starts from the model's own
            by_source[source].append(f"{symbol} {energy:.4f}")
    for source, energies in by_source.items():
        log.info("%sReference energies in eV, from %s: %s.", prefix, source, ", ".join(energies))
    log.info("%sResidual: mean %.4f, RMS %.4f eV/atom.", prefix, head.residual_mean, head.residual_rms)


def _describe_units(units: UnitsConfig) -> str:
    energy = units.energy or "eV"
    length = units.length or "Å"
    forces = units.forces or f"{energy}/{length}"
    stress = units.stress or f"{energy}/{length}³"
    return f"energy in {energy}, length in {length}, forces in {forces}, stress in {stress}"
