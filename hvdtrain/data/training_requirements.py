"""Refusing data that can be read, but that does not fit the config of a training run."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from hvdtrain.config.schema import DataConfig, LossConfig
from hvdtrain.data.plausibility import median
from hvdtrain.data.requirements import LABEL_LOSSES, keys_present
from hvdtrain.data.statistics import Statistics
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

_IMPOSSIBLE_BINDING_ENERGY = 50.0  # eV/atom; no atom is bound by more than about 10


def require_config_types(stores: Sequence[Store], data: DataConfig) -> None:
    """Refuse a weight for a config_type that no frame has."""
    present = list(dict.fromkeys(chain.from_iterable(store.config_types for store in stores)))
    for name in data.config_type_weights:
        if name not in present:
            raise InputError(
                f"data.config_type_weights has {name}, but no frame has that config_type. Those present are: "
                f"{', '.join(filter(None, present[:60])) or 'none'}. Correct the name, or remove it."
            )


def require_labels(train: FrameSet, validation: FrameSet, loss: LossConfig, section: str) -> None:
    """Refuse a loss that needs a label which the frames lack. `section` is the loss's name in the config."""
    trained = [target for target in TARGETS if loss.weights[target.name]]
    for target in trained:
        if not train.has(target).any():
            raise InputError(_missing_label(train.store, target.name, loss.weights[target.name], section))
    if len(validation) and not any(validation.has(target).any() for target in trained):
        raise InputError(
            f"No validation frame in {_file_names(validation.store)} has a label that the loss uses. "
            f"{keys_present(validation.store.notes)} Check data.keys and data.validation."
        )


def _missing_label(store: Store, name: str, weight: float, section: str) -> str:
    """Return the message for a label that no training frame has, with the reason if the files' findings give one."""
    for path, finding, frames in store.findings():
        if finding.kind in LABEL_LOSSES and name in finding.labels:
            return (
                f"{section}.{name} is {weight}, but no training frame has usable {name}. {path}: "
                f"{finding.about(frames)} Add other frames, or set {section}.{name}: 0."
            )
    return (
        f"{section}.{name} is {weight}, but no training frame in {_file_names(store)} has {name}. "
        f"{keys_present(store.notes)} Name the right one in data.keys.{name}, or set {section}.{name}: 0."
    )


def _file_names(store: Store) -> str:
    first, *others = store.paths
    return f"{first} and {len(others)} more files" if others else str(first)


def require_plausible_energies(train: FrameSet, statistics: Statistics, data: DataConfig) -> None:
    """Refuse a file whose energies are in no named unit, and far from what the reference energies add up to."""
    if data.old_rules:
        return
    notes_of = dict(zip(train.store.paths, train.store.notes, strict=True))
    for head, of_head in train.by_head().items():
        for path, frames in FrameSet(train.store, np.sort(of_head.rows)).by_file():
            if "energy" in notes_of[path]["named"]:
                continue
            _, residuals = statistics.residuals(frames, head)
            typical = median(np.abs(residuals))
            if typical > _IMPOSSIBLE_BINDING_ENERGY:
                raise InputError(
                    f"{path} states no unit, and the reference energies typically leave {typical:,.0f} eV/atom of its "
                    "energies, far more than any bond. All files and data.reference_energies must share a level of "
                    "theory. Correct that, or set data.units.energy to the file's unit, which may be eV."
                )
