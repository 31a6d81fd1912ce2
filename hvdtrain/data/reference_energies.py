"""Each element's reference energy: given, from isolated atoms, or fitted. All in float64."""

import glob
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from hvdtrain.config.loading import MAX_BYTES, text_of_small_file
from hvdtrain.config.values import energies_by_element_or_head
from hvdtrain.config.yaml_reader import read_yaml
from hvdtrain.data.heads import as_in_model
from hvdtrain.data.store.prepared import ELEMENT_SLOTS, FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.text import shortened
from hvdtrain.targets import DEFAULT_HEAD, ENERGY

_AGREEMENT = 1e-3  # eV, between two frames of the same isolated atom
_LARGEST_STANDARD_ERROR = 5.0  # eV, about an atom's whole binding energy
_OTHER_TRAINERS_WORDS = {
    "average": "hvdtrain's word for a least-squares fit is `fit`.",
    "estimated": "Set it to `fit`, which in fine-tuning fits them to what the first model leaves unexplained.",
    "foundation": "`hvdtrain info MODEL` shows that model's values. Give those, or `fit`.",
    "isolated": "Leave the key out, and training frames that are tagged as isolated atoms are used.",
}


class Given(NamedTuple):
    energies: dict[str, float]
    source: str  # completes "from ..."


def given_by_head(setting: Any, train: Store, heads: Sequence[str], read: Callable[[str], Store]) -> dict[str, Given]:
    """What data.reference_energies, which is `setting`, gives each head."""
    if setting == "fit":
        return {head: Given({}, "") for head in heads}
    source = "the config"
    if isinstance(setting, str):
        source = setting
        if (setting := _values_in_file(source)) is None:
            return _from_atoms_by_head(read(source).usable(), heads, source)
    if setting is not None and not any(isinstance(own, dict) for own in setting.values()):
        if setting and len(heads) > 1:
            raise InputError(
                f"data.reference_energies has one set of values, but the heads {', '.join(heads)} each have their own. "
                f"Put the values under each head's name, as in {{{heads[0]}: {setting}}}."
            )
        return {head: Given(setting, source) for head in heads}
    given = {as_in_model(head, heads): Given(own, source) for head, own in (setting or {}).items()}
    for head in (head for head in given if head not in heads):
        raise InputError(f"data.reference_energies names the head {head!r}. Choose from {', '.join(heads)}.")
    isolated = (usable := train.usable())[usable.column("isolated")]
    if len(given) == len(heads):
        return given
    return (
        _from_atoms_by_head(isolated[isolated.head_index(list(given)) < 0], heads, "isolated atoms in data.train")
        | given
    )


def _values_in_file(name: str) -> dict[str, Any] | None:
    """The energies by element in a JSON or YAML file, as MACE's users keep them. None if it may hold frames."""
    path = user_path(name)
    if not path.exists() and not glob.has_magic(name):
        raise InputError(
            f"data.reference_energies is {shortened(name)}, but there is no such file. "
            + _OTHER_TRAINERS_WORDS.get(name.lower(), "Give a file, energies as in {H: -13.6, O: -2043.9}, or `fit`.")
        )
    if path.suffix.lower() not in (".json", ".yaml", ".yml") or not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    text = text_of_small_file(path)
    if "[" in text:  # frames need lists, and these values have none
        return None
    content, _ = read_yaml(text.expandtabs(), name)  # JSON may be indented with tabs
    try:
        return energies_by_element_or_head(content)
    except ValueError as error:
        raise InputError(f"{name}, the file of data.reference_energies, {error}.") from None


def _from_atoms_by_head(atoms: FrameSet, heads: Sequence[str], source: str) -> dict[str, Given]:
    by_head = atoms.by_head()
    if len(heads) == 1 and heads[0] not in by_head and DEFAULT_HEAD in by_head:
        by_head[heads[0]] = by_head.pop(DEFAULT_HEAD)
    # A file may well hold the atoms of more heads than this run trains.
    for head, own in by_head.items():
        if head not in heads and (head == DEFAULT_HEAD or by_head.keys().isdisjoint(heads)):
            raise InputError(
                f"{atoms.store.locate(own.rows[0])} is an isolated atom of the head {head!r}, but the training frames "
                f"belong to {', '.join(heads)}. Give it one of those, with its `head` key or in data.per_file."
            )
    return {head: Given(_from_isolated_atoms(by_head.get(head, atoms[:0])), source) for head in heads}


def _from_isolated_atoms(frames: FrameSet) -> dict[str, float]:
    store = frames.store
    found: dict[str, list[int]] = defaultdict(list)
    for row, entry, has_energy in zip(frames.rows.tolist(), store.index[frames.rows], frames.has(ENERGY), strict=True):
        if entry["atoms"] != 1 or not has_energy:
            raise InputError(
                f"{store.locate(row)}: a reference energy needs a frame of one atom with an energy. Correct "
                "the frame, or give data.reference_energies as numbers."
            )
        rows = found[symbol := chemical_symbols[store.numbers[entry["first_atom"]]]]
        rows.append(row)
        if abs(entry["energy"] - (first := store.index["energy"][rows[0]])) > _AGREEMENT:
            raise InputError(
                f"{store.locate(row)} gives an isolated {symbol} atom {entry['energy']} eV, but "
                f"{store.locate(rows[0])} gives it {first} eV. Remove one, or set data.reference_energies."
            )
    return {symbol: float(store.index["energy"][rows[0]]) for symbol, rows in found.items()}


def fit_the_rest(frames: FrameSet, elements: list[str], known: dict[str, float]) -> tuple[np.ndarray, list[str]]:
    """All elements' energies: `known` as given, the others by least squares on the energy per atom.

    Also the elements whose energies the data leave open.
    """
    energies = np.array([known.get(symbol, 0.0) for symbol in elements])
    free = np.array([symbol not in known for symbol in elements])
    if not free.any():
        return energies, []
    numbers = [atomic_numbers[symbol] for symbol in elements]
    # A running QR factor streams like normal equations, without squaring the condition number.
    factor = np.zeros((0, free.sum() + 1))
    for chunk, counts in frames.having(ENERGY).compositions():
        atoms = chunk.column("atoms")
        fractions = counts[:, numbers] / atoms[:, None]
        rest = chunk.column("energy") / atoms - fractions @ energies
        stacked = np.vstack([factor, np.column_stack([fractions[:, free], rest])])
        factor = np.asarray(np.linalg.qr(stacked, mode="r"))
    # With one composition in every frame the system is singular, and this takes the shortest solution.
    energies[free] = np.linalg.lstsq(factor[:, :-1], factor[:, -1], rcond=1e-9)[0]
    if not len(factor):
        return energies, []
    scatter = np.linalg.norm(factor[:, :-1] @ energies[free] - factor[:, -1]) / np.sqrt(frames.has(ENERGY).sum())
    _, values, directions = np.linalg.svd(factor[:, :-1])
    values = np.maximum(np.pad(values, (0, len(directions) - len(values))), 1e-12)
    errors = max(scatter, _AGREEMENT) * np.linalg.norm(directions / values[:, None], axis=0)
    return energies, np.array(elements)[free][errors > _LARGEST_STANDARD_ERROR].tolist()


def residuals(frames: FrameSet, elements: list[str], energies: np.ndarray) -> tuple[FrameSet, np.ndarray]:
    """The frames that have an energy, and what is left of it per atom after the reference energies."""
    frames = frames.having(ENERGY)
    by_number = np.zeros(ELEMENT_SLOTS)
    by_number[[atomic_numbers[symbol] for symbol in elements]] = energies
    parts = [np.zeros(0)]
    for chunk in frames.chunks():
        atoms, numbers = chunk.column("atoms"), chunk.store.numbers[chunk.store.atom_rows(chunk.rows)]
        totals = np.add.reduceat(by_number[numbers], np.cumsum(atoms) - atoms)
        parts.append((chunk.column("energy") - totals) / atoms)
    return frames, np.concatenate(parts)
