"""Moving a saved model's reference energies to the zero of energy of new data."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reference_energies import element_fractions, fit_state_energies
from hvdtrain.data.states import places_in
from hvdtrain.data.statistics import FITTED
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe, add_state_energies
from hvdtrain.targets import ENERGY

log = logging.getLogger(__name__)

ANOTHER_ZERO_OF_ENERGY = 1.0  # eV; a larger shift means that the data have another zero than the first model
_FRAMES_FOR_REFIT = 1000

EnergiesOf = Callable[[FrameSet], np.ndarray]  # the model's present prediction for each frame


def shift_state_energies(model: Potential, recipe: Recipe, dataset: Dataset, energies_of: EnergiesOf) -> None:
    """Fit the constant energies of the charges and spins, if the model has any, to what it leaves unexplained."""
    if not recipe.takes_states:
        return
    for head, frames in dataset.train.having(ENERGY).by_head().items():
        states = recipe.states[head]
        places = places_in(states, frames)
        is_taken = np.isin(frames.rows, frames.sample(_FRAMES_FOR_REFIT).rows)
        is_taken[np.unique(places, return_index=True)[1]] = True
        sample = frames[is_taken]
        unexplained = sample.column("energy") - energies_of(sample)
        shifts = fit_state_energies(sample, unexplained, model.elements, places[is_taken], len(states))
        add_state_energies(model, recipe, head, shifts.tolist())


def shift_reference_energies(model: Potential, known: Sequence[str], dataset: Dataset, energies_of: EnergiesOf) -> None:
    """Set the reference energies that the data give, and fit the others to what the network leaves unexplained.

    Those of the `known` elements change least. The model's first heads are the data's.
    """
    heads = dataset.statistics.heads
    for energies, (head, frames) in zip(model.reference_energies, dataset.train.by_head().items(), strict=False):
        statistics = heads[head]
        before = dict(zip(model.elements, energies.tolist(), strict=True))
        to_fit = []
        for symbol, energy, source in zip(
            statistics.elements, statistics.reference_energies, statistics.reference_sources, strict=True
        ):
            if source == FITTED:
                to_fit.append(symbol)
            else:
                energies[model.elements.index(symbol)] = energy
        labelled = frames.having(ENERGY)
        if to_fit and len(labelled):
            shifts = _fitted_shifts(labelled.sample(_FRAMES_FOR_REFIT), to_fit, known, energies_of)
            energies[[model.elements.index(symbol) for symbol in to_fit]] += energies.new_tensor(shifts)
        after = dict(zip(model.elements, energies.tolist(), strict=True))
        _log_shifts(f"Head {head}: " if len(heads) > 1 else "", before, after, known, statistics.elements)
    _lend_to_other_heads(model, known, dataset)


def _lend_to_other_heads(model: Potential, known: Sequence[str], dataset: Dataset) -> None:
    """Give a head whose frames lack a new element that element's reference energy from the first head that has it."""
    heads = dataset.statistics.heads.values()
    for column, symbol in enumerate(model.elements):
        if symbol in known:
            continue
        lenders = [row for row, head in enumerate(heads) if symbol in head.elements]
        borrowers = [row for row in range(len(model.reference_energies)) if row not in lenders]
        model.reference_energies[borrowers, column] = model.reference_energies[lenders[0], column].item()


def _fitted_shifts(
    frames: FrameSet, to_fit: Sequence[str], known: Sequence[str], energies_of: EnergiesOf
) -> np.ndarray:
    fractions = np.vstack([of_part for _, of_part in element_fractions(frames, to_fit)])
    unexplained = (frames.column("energy") - energies_of(frames)) / frames.column("atoms")
    return _smallest_shifts(fractions, unexplained, np.isin(to_fit, known))


def _smallest_shifts(fractions: np.ndarray, unexplained: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Of the least-squares solutions for the elements' shifts, the one that moves the known elements least."""

    def pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        kept = values > 1e-6 * np.linalg.norm(fractions)
        return right[kept].T / values[kept] @ left.T[kept]

    of_known, of_new = fractions[:, is_known], fractions[:, ~is_known]
    fit_new = pseudo_inverse(of_new)

    def beyond_new(values: np.ndarray) -> np.ndarray:
        """What the new elements cannot explain."""
        return values - of_new @ (fit_new @ values)

    shifts = np.zeros(len(is_known))
    shifts[is_known] = pseudo_inverse(beyond_new(of_known)) @ beyond_new(unexplained)
    shifts[~is_known] = fit_new @ (unexplained - of_known @ shifts[is_known])
    return shifts


def _log_shifts(
    prefix: str, before: dict[str, float], after: dict[str, float], known: Sequence[str], present: Sequence[str]
) -> None:
    largest_shift = max(abs(after[symbol] - before[symbol]) for symbol in known)
    values = ", ".join(f"{symbol} {after[symbol]:.4f}" for symbol in present)
    log.info("%sReference energies in eV, within %.3f eV of the first model's: %s.", prefix, largest_shift, values)
    absent = [symbol for symbol in known if symbol not in present]
    if largest_shift > ANOTHER_ZERO_OF_ENERGY and absent:
        log.warning(
            "%sThe new data have another zero of energy, and lack %s. Those keep the first model's, so their energies "
            "cannot be compared with the others'.",
            prefix,
            " ".join(absent) if len(absent) <= 10 else f"{len(absent)} of its elements",
        )
