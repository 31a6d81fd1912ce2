"""What was understood of the data, for the log and for `hvdtrain check`."""

import logging
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import Config, UnitsConfig
from hvdtrain.data.batches import species_table
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.diagnosis import warnings_about
from hvdtrain.data.reading.labels import CONVENTIONAL_KEYS
from hvdtrain.data.statistics import FITTED, HeadStatistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.reporting.console import table
from hvdtrain.runtime.text import counted
from hvdtrain.targets import DEFAULT_HEAD, ENERGY, STRESS, TARGETS

log = logging.getLogger(__name__)


def split_summary(frames: FrameSet) -> dict[str, Any]:
    with_energy, with_stress = frames.having(ENERGY), frames.having(STRESS)
    per_atom = with_energy.column("energy") / with_energy.column("atoms")
    stress = np.sum([chunk.column("stress").sum(axis=0) for chunk in with_stress.chunks()], axis=0)
    return {
        "frames": len(frames),
        "atoms": int(frames.column("atoms").sum()),
        "edges": int(frames.column("edges").sum()),
        "elements": [chemical_symbols[number] for number in frames.first_frames_by_element()],
        "heads": {head: len(own) for head, own in frames.by_head().items()},
        "labelled": {target.name: int(frames.has(target).sum()) for target in TARGETS},
        "energy_per_atom_mean": float(per_atom.mean()) if len(per_atom) else None,
        "forces_rms": frames.force_rms(),
        "stress_mean": (stress / len(with_stress)).tolist() if len(with_stress) else None,
    }


def keys_taken(dataset: Dataset) -> dict[str, dict[str, int]]:
    """For each label, the keys that it came from and in how many frames."""
    taken: dict[str, Counter[str]] = {label: Counter() for label in CONVENTIONAL_KEYS}
    for store in dataset.stores:
        for notes in store.notes:
            for label, counts in taken.items():
                counts.update(notes[label])
    return {label: dict(counts) for label, counts in taken.items() if counts}


def log_dataset(dataset: Dataset, config: Config) -> None:
    rows: list[list[Any]] = [["Split", "frames", "atoms", "edges", *(f"with {target.name}" for target in TARGETS)]]
    heads = dataset.statistics.heads
    for name, split in dataset.splits.items():
        by_head = split.by_head() if list(heads) != [DEFAULT_HEAD] else {}
        for title, frames in [(name, split), *((f"  head {head}", own) for head, own in by_head.items())]:
            if len(frames):
                counts = [len(frames), frames.column("atoms").sum(), frames.column("edges").sum()]
                rows.append([title, *(f"{count:,}" for count in (*counts, *frames.column("labelled").sum(axis=0)))])
    log.info("%s", table(rows))
    keys = (f"{label} from {' and '.join(taken)}" for label, taken in keys_taken(dataset).items())
    log.info("Keys: %s.", ", ".join(keys))
    if unused := _label_like_keys_not_taken(dataset):
        log.info("Also present, and not used: %s. data.keys chooses.", ", ".join(unused))
    log.info("Units, where neither the format nor the file fixes them: %s.", _describe_units(config.data.units))
    if stated := dict.fromkeys(unit for store in dataset.stores for notes in store.notes for unit in notes["units"]):
        log.info("Some files have units of their own, which are followed: %s.", ", ".join(stated))
    for pattern, settings in config.data.per_file.items():
        if settings.units != UnitsConfig():
            log.info("Units of %s: %s.", pattern, _describe_units(settings.units))

    for head, statistics in heads.items():
        _log_references(statistics, f"Head {head}: " if len(heads) > 1 else "", bool(config.model.init_from))
    if dataset.replay:
        summary, size = replay_summary(dataset), min(config.replay.batch_size, len(dataset.replay))
        log.info(
            "Replay: %s, of which %d have elements of data.train. Each step takes %d.",
            *(counted(summary["frames"], "frame"), summary["with_training_elements"], size),
        )
    if not config.loss.stress and dataset.train.has(STRESS).any():
        log.info("The frames have stress, which is measured but not learnt, since loss.stress is 0.")
    for warning in warnings_about(dataset, config):
        log.warning("%s", warning)


def replay_summary(dataset: Dataset) -> dict[str, int]:
    assert dataset.replay is not None
    wanted = species_table(dataset.statistics.elements) >= 0
    related = sum(int(counts[:, wanted].any(axis=1).sum()) for _, counts in dataset.replay.compositions())
    return {"frames": len(dataset.replay), "with_training_elements": related}


def _log_references(own: HeadStatistics, prefix: str, fine_tuning: bool) -> None:
    by_source = defaultdict(list)
    for symbol, energy, source in zip(own.elements, own.reference_energies, own.reference_sources, strict=True):
        if source != FITTED or not fine_tuning:  # which starts from the model's own
            by_source[source].append(f"{symbol} {energy:.4f}")
    for source, energies in by_source.items():
        log.info("%sReference energies in eV, from %s: %s.", prefix, source, ", ".join(energies))
    log.info("%sResidual: mean %.4f, RMS %.4f eV/atom.", prefix, own.residual_mean, own.residual_rms)


def _describe_units(units: UnitsConfig) -> str:
    energy, length = units.energy or "eV", units.length or "Å"
    forces = units.forces or f"{energy}/{length}"
    return (
        f"energy in {energy}, length in {length}, forces in {forces}, stress in {units.stress or f'{energy}/{length}³'}"
    )


def _label_like_keys_not_taken(dataset: Dataset) -> list[str]:
    taken = {key for keys in keys_taken(dataset).values() for key in keys}
    present = {key for store in dataset.stores for notes in store.notes for key in notes["present"]}
    return sorted(
        key for key in present - taken if re.search("(energ|force|stress|virial)(?!.*(unit|weight))", key.lower())
    )
