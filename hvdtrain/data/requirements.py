"""What data must satisfy as a whole before anything is trained on it."""

from collections.abc import Iterable, Sequence

from ase.data import chemical_symbols

from hvdtrain.config.schema import DataConfig, LossConfig
from hvdtrain.data.findings import Kind, findings_in
from hvdtrain.data.labels import CONVENTIONAL_KEYS
from hvdtrain.data.sources import is_marked_predicted, settings_for
from hvdtrain.data.store import FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS


def require_known_labels(store: Store, data: DataConfig) -> None:
    """Refuses labels whose unit is unknown, and a model's predictions that the config does not mark as such."""
    for path, notes in zip(store.paths, store.notes, strict=True):
        for finding, frames in findings_in(notes).items():
            if finding.kind is Kind.UNKNOWN_UNIT:
                raise InputError(f"{path}: {finding.about(frames)}")
            if finding.kind is Kind.PREDICTED and not is_marked_predicted(path, data):
                raise InputError(
                    f"{path}: {finding.about(frames)} Leave the file out. If you do mean to use a model's predictions "
                    f'as labels, say so with `data.per_file: {{"{path.name}": {{predicted: true}}}}`.'
                )


def require_named_keys(stores: Sequence[Store], data: DataConfig, must_exist: bool = True) -> None:
    """A key in data.keys must exist, and must not hide the labels of a file that uses another name."""
    for store in stores:
        require_known_labels(store, data)
    files = [
        (path, notes)
        for store in stores
        for path, notes in zip(store.paths, store.notes, strict=True)
        if path not in store.unreadable
    ]
    for label, conventional in CONVENTIONAL_KEYS.items():
        named = [(path, notes, getattr(settings_for(path, data).keys, label)) for path, notes in files]
        found = {key for _, notes, key in named if notes[label]}
        for path, notes, key in named:
            if key is None or notes[label]:
                continue
            if (must_exist and key not in found) or any(
                present.lower() in conventional for present in notes["present"]
            ):
                raise InputError(
                    f"data.keys.{label} is {key}, but no frame of {path} has such a {label}. "
                    f"{keys_present([notes])} Correct the key, or give this file its own in data.per_file."
                )


def require_config_types(stores: Sequence[Store], data: DataConfig) -> None:
    present = list(dict.fromkeys(name for store in stores for name in store.config_types))
    for name in (name for name in data.config_type_weights if name not in present):
        raise InputError(
            f"data.config_type_weights has {name}, but no frame has that config_type. Those present are: "
            f"{', '.join(filter(None, present[:60])) or 'none'}. Correct the name, or remove it."
        )


def require_labels(train: FrameSet, validation: FrameSet, loss: LossConfig, section: str) -> None:
    trained = [target for target in TARGETS if loss.weights[target.name]]
    for name in (target.name for target in trained if not train.has(target).any()):
        raise InputError(
            f"{section}.{name} is {loss.weights[name]}, but no training frame in {_names(train.store)} has {name}. "
            f"{keys_present(train.store.notes)} Name the right one in data.keys.{name}, or set {section}.{name}: 0."
        )
    if len(validation) and not any(validation.has(target).any() for target in trained):
        raise InputError(
            f"No validation frame in {_names(validation.store)} has a label that the loss uses. "
            f"{keys_present(validation.store.notes)} Check data.keys and data.validation."
        )


def require_known_elements(frames: FrameSet, elements: Sequence[str]) -> None:
    for number, row in frames.first_frames_by_element().items():
        if chemical_symbols[number] not in elements:
            raise InputError(f"{frames.store.locate(row)}: {unknown_element(number, elements)}")


def unknown_element(number: int, elements: Sequence[str]) -> str:
    symbol = chemical_symbols[number]
    return (
        f"the element {symbol} is not in the training data, which has {', '.join(elements)}. Train on frames "
        f"with {symbol} too, or leave this one out."
    )


def keys_present(notes: Iterable[dict]) -> str:
    keys = dict.fromkeys(key for file in notes for key in file["present"])
    return f"The keys present are: {', '.join(list(keys)[:60]) or 'none'}."


def _names(store: Store) -> str:
    return str(store.paths[0]) + (f" and {len(store.paths) - 1} more files" if len(store.paths) > 1 else "")
