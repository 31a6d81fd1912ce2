"""Moving a saved model's reference energies to the zero of energy of new data."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.data.dataset import Dataset
from hvdtrain.data.statistics import FITTED
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Potential
from hvdtrain.targets import ENERGY

log = logging.getLogger(__name__)

_FRAMES_FOR_REFIT = 1000
ANOTHER_ZERO_OF_ENERGY = 1.0  # eV


def shift_reference_energies(
    model: Potential, known: Sequence[str], dataset: Dataset, energies_of: Callable[[FrameSet], np.ndarray]
) -> None:
    """Fit those that are not given to what the network leaves unexplained, changing the `known` ones least.

    The model's first heads are the data's.
    """
    heads = dataset.statistics.heads
    for row, (head, frames) in zip(model.reference_energies, dataset.train.by_head().items(), strict=False):
        own, before, free = heads[head], dict(zip(model.elements, row.tolist(), strict=True)), []
        for symbol, energy, source in zip(own.elements, own.reference_energies, own.reference_sources, strict=True):
            if source == FITTED:
                free.append(symbol)
            else:
                row[model.elements.index(symbol)] = energy
        if free and len(frames := frames.having(ENERGY)):
            shifts = _fitted_shifts(frames.sample(_FRAMES_FOR_REFIT), free, known, energies_of)
            row[[model.elements.index(symbol) for symbol in free]] += row.new_tensor(shifts)
        after = dict(zip(model.elements, row.tolist(), strict=True))
        _log(f"Head {head}: " if len(heads) > 1 else "", before, after, known, own.elements)
    _lend_to_other_heads(model, known, dataset)


def _lend_to_other_heads(model: Potential, known: Sequence[str], dataset: Dataset) -> None:
    """A head whose frames lack a new element takes its reference energy from the first head that has it."""
    heads = dataset.statistics.heads.values()
    for column, symbol in enumerate(model.elements):
        if symbol in known:
            continue
        lenders = [row for row, head in enumerate(heads) if symbol in head.elements]
        borrowers = [row for row in range(len(model.reference_energies)) if row not in lenders]
        model.reference_energies[borrowers, column] = model.reference_energies[lenders[0], column].item()


def _fitted_shifts(
    frames: FrameSet, free: Sequence[str], known: Sequence[str], energies_of: Callable[[FrameSet], np.ndarray]
) -> np.ndarray:
    atoms = frames.column("atoms")
    counts = np.vstack([counts[:, [atomic_numbers[symbol] for symbol in free]] for _, counts in frames.compositions()])
    unexplained = (frames.column("energy") - energies_of(frames)) / atoms
    return _smallest_shifts(counts / atoms[:, None], unexplained, np.isin(free, known))


def _smallest_shifts(fractions: np.ndarray, unexplained: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of the least-squares solutions, the one that moves the `known` columns least."""

    def inverse(matrix: np.ndarray) -> np.ndarray:
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        kept = values > 1e-6 * np.linalg.norm(fractions)
        return right[kept].T / values[kept] @ left.T[kept]

    old, new, shifts = fractions[:, known], fractions[:, ~known], np.zeros(len(known))
    to_new = inverse(new)
    shifts[known] = inverse(old - new @ (to_new @ old)) @ (unexplained - new @ (to_new @ unexplained))
    shifts[~known] = to_new @ (unexplained - old @ shifts[known])
    return shifts


def _log(
    prefix: str, before: dict[str, float], after: dict[str, float], known: Sequence[str], present: Sequence[str]
) -> None:
    moved = max(abs(after[symbol] - before[symbol]) for symbol in known)
    values = ", ".join(f"{symbol} {after[symbol]:.4f}" for symbol in present)
    log.info("%sReference energies in eV, within %.3f eV of the first model's: %s.", prefix, moved, values)
    if moved > ANOTHER_ZERO_OF_ENERGY and (absent := [symbol for symbol in known if symbol not in present]):
        log.warning(
            "%sThe new data have another zero of energy, and lack %s. Those keep the first model's, so their energies "
            "cannot be compared with the others'.",
            prefix,
            " ".join(absent) if len(absent) <= 10 else f"{len(absent)} of its elements",
        )
