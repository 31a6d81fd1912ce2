"""Each element's reference energy: given, from isolated atoms, or fitted. All in float64."""

import glob
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from hvdtrain.config.loading import MAX_BYTES, text_of_small_file
from hvdtrain.config.values import energies_by_element_or_head
from hvdtrain.config.yaml_reader import read_yaml
from hvdtrain.data.heads import as_in_model
from hvdtrain.data.reading.electronic_state import UNSTATED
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
    """The reference energies of one head that need no fit, by element."""

    energies: dict[str, float]
    source: str  # completes "from ..."


def given_by_head(setting: Any, train: Store, heads: Sequence[str], read: Callable[[str], Store]) -> dict[str, Given]:
    """Return the energies that `setting`, the value of data.reference_energies, gives each head.

    `read` opens a file of isolated atoms. A head that is given nothing takes the isolated atoms of `train`.
    """
    if setting == "fit":
        return {head: Given({}, "") for head in heads}
    if not isinstance(setting, str):
        return _from_values(setting, "the config", train, heads)
    values = _values_in_file(setting)
    if values is None:
        return _from_atoms_by_head(read(setting).usable(), heads, setting)
    return _from_values(values, setting, train, heads)


def _from_values(values: dict[str, Any] | None, source: str, train: Store, heads: Sequence[str]) -> dict[str, Given]:
    """Return each head's energies, from `values` by element, or by head and element, or from none."""
    if values is not None and not any(isinstance(value, dict) for value in values.values()):
        if values and len(heads) > 1:
            raise InputError(
                f"data.reference_energies has one set of values, but the heads {', '.join(heads)} each have their own. "
                f"Put the values under each head's name, as in {{{heads[0]}: {values}}}."
            )
        return {head: Given(values, source) for head in heads}
    by_head = {as_in_model(head, heads): Given(energies, source) for head, energies in (values or {}).items()}
    for head in by_head:
        if head not in heads:
            raise InputError(f"data.reference_energies names the head {head!r}. Choose from {', '.join(heads)}.")
    if len(by_head) == len(heads):
        return by_head
    usable = train.usable()
    isolated = usable[usable.column("isolated")]
    of_other_heads = isolated[isolated.head_index(list(by_head)) < 0]
    return _from_atoms_by_head(of_other_heads, heads, "isolated atoms in data.train") | by_head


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
    """Return each head's energies, from frames of isolated atoms."""
    by_head = atoms.by_head()
    if len(heads) == 1 and heads[0] not in by_head and DEFAULT_HEAD in by_head:
        by_head[heads[0]] = by_head.pop(DEFAULT_HEAD)
    # A file may well hold the atoms of more heads than this run trains.
    for head, frames in by_head.items():
        if head not in heads and (head == DEFAULT_HEAD or by_head.keys().isdisjoint(heads)):
            raise InputError(
                f"{atoms.store.locate(frames.rows[0])} is an isolated atom of the head {head!r}, but the training "
                f"frames belong to {', '.join(heads)}. Give it one of those, with its `head` key or in data.per_file."
            )
    return {head: Given(_from_isolated_atoms(by_head.get(head, atoms[:0])), source) for head in heads}


def _from_isolated_atoms(frames: FrameSet) -> dict[str, float]:
    """Return each element's energy, from the first frame that has it. Later frames must agree with that."""
    store = frames.store
    numbers = store.numbers[frames.column("first_atom")]
    is_neutral = np.isin(frames.stated()[:, 0], [0, UNSTATED])
    frames = frames[is_neutral | ~np.isin(numbers, numbers[is_neutral])]  # an ion serves only in place of its atom
    first_rows: dict[str, int] = {}
    for row, entry, has_energy in zip(frames.rows.tolist(), store.index[frames.rows], frames.has(ENERGY), strict=True):
        if entry["atoms"] != 1 or not has_energy:
            raise InputError(
                f"{store.locate(row)}: a reference energy needs a frame of one atom with an energy. Correct "
                "the frame, or give data.reference_energies as numbers."
            )
        symbol = chemical_symbols[store.numbers[entry["first_atom"]]]
        first_row = first_rows.setdefault(symbol, row)
        first_energy = store.index["energy"][first_row]
        if abs(entry["energy"] - first_energy) > _AGREEMENT:
            raise InputError(
                f"{store.locate(row)} gives an isolated {symbol} atom {entry['energy']} eV, but "
                f"{store.locate(first_row)} gives it {first_energy} eV. Remove one, or set data.reference_energies."
            )
    return {symbol: float(store.index["energy"][row]) for symbol, row in first_rows.items()}


def fit_the_rest(
    frames: FrameSet, totals: np.ndarray, elements: list[str], known: dict[str, float]
) -> tuple[np.ndarray, list[str]]:
    """Return all elements' energies, and the elements whose energies the data leave open.

    Those in `known` are kept, and the others are fitted by least squares to the frames' `totals`, per atom.
    """
    energies = np.array([known.get(symbol, 0.0) for symbol in elements])
    free = np.array([symbol not in known for symbol in elements])
    if not free.any():
        return energies, []
    factor = np.zeros((0, free.sum() + 1))
    for part, fractions in element_fractions(frames, elements):
        rest = totals[part] / frames[part].column("atoms") - fractions @ energies
        factor = _with_rows(factor, np.column_stack([fractions[:, free], rest]))
    # With one composition in every frame the system is singular, and this takes the shortest solution.
    energies[free] = np.linalg.lstsq(factor[:, :-1], factor[:, -1], rcond=1e-9)[0]
    if not len(factor):
        return energies, []
    errors = _standard_errors(factor, energies[free], len(frames))
    return energies, np.array(elements)[free][errors > _LARGEST_STANDARD_ERROR].tolist()


def _standard_errors(factor: np.ndarray, solution: np.ndarray, frame_count: int) -> np.ndarray:
    """Return each fitted energy's standard error, given the fit's QR factor with its right-hand side as last column."""
    scatter = np.linalg.norm(factor[:, :-1] @ solution - factor[:, -1]) / np.sqrt(frame_count)
    _, singular_values, directions = np.linalg.svd(factor[:, :-1])
    singular_values = np.pad(singular_values, (0, len(directions) - len(singular_values)))
    singular_values = np.maximum(singular_values, 1e-12)
    return max(scatter, _AGREEMENT) * np.linalg.norm(directions / singular_values[:, None], axis=0)


def fit_state_energies(
    frames: FrameSet, totals: np.ndarray, elements: list[str], places: np.ndarray, states: int
) -> np.ndarray:
    """Return each state's energy beyond the first's, from what no energies of the elements explain of the `totals`.

    `places` are those of the frames' states.
    """
    if states < 2 or not len(frames):
        return np.zeros(states)
    factor = np.zeros((0, len(elements) + states))
    for part, fractions in element_fractions(frames, elements):
        is_in_state = places[part, None] == np.arange(1, states)
        per_atom = np.column_stack([is_in_state, totals[part]]) / frames[part].column("atoms")[:, None]
        factor = _with_rows(factor, np.hstack([fractions, per_atom]))
    of_elements, others = np.hsplit(factor, [len(elements)])
    unexplained = others - of_elements @ np.linalg.lstsq(of_elements, others, rcond=1e-9)[0]
    # The damping leaves a state at zero if its frames differ from all others in their composition anyway.
    damping = 1e-5 * np.linalg.norm(others[:, :-1]) * np.eye(states - 1, states)
    damped = np.vstack([unexplained, damping])
    return np.array([0.0, *np.linalg.lstsq(damped[:, :-1], damped[:, -1], rcond=None)[0]])


def residuals(frames: FrameSet, totals: np.ndarray, elements: list[str], energies: np.ndarray) -> np.ndarray:
    """Return what is left of the frames' `totals` per atom, after the reference energies."""
    by_number = np.zeros(ELEMENT_SLOTS)
    by_number[[atomic_numbers[symbol] for symbol in elements]] = energies
    sums = [np.zeros(0)]
    for chunk in frames.chunks():
        atoms = chunk.column("atoms")
        numbers = chunk.store.numbers[chunk.store.atom_rows(chunk.rows)]
        sums.append(np.add.reduceat(by_number[numbers], np.cumsum(atoms) - atoms))
    return (totals - np.concatenate(sums)) / frames.column("atoms")


def element_fractions(frames: FrameSet, elements: Sequence[str]) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield parts of the frames, each with the elements' shares of every frame's atoms."""
    numbers = [atomic_numbers[symbol] for symbol in elements]
    start = 0
    for chunk, counts in frames.compositions():
        yield slice(start, start + len(chunk)), counts[:, numbers] / chunk.column("atoms")[:, None]
        start += len(chunk)


def _with_rows(factor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a QR factor after more rows. It streams like normal equations, without squaring the condition number."""
    return np.asarray(np.linalg.qr(np.vstack([factor, rows]), mode="r"))
