"""Electronic states: which of them a model knows, and which of those a frame is in."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hvdtrain.data.reading.electronic_state import UNSTATED, Stated
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import FrameError, InputError

State = list[float]
"""A total charge and a spin multiplicity, as a model file keeps them."""

NO_SPIN = 0  # in the states of a head whose training frames stated none
_HIGHEST_USUAL_SPIN = 2  # such a head is taken to know singlets and doublets
_MOST_NAMED = 12
_TO_IGNORE = "If the keys mean something else, name others in data.keys, or set data.use_charge_and_spin: false."


def distinct(frames: FrameSet) -> tuple[list[Stated], np.ndarray]:
    """Return the different things that the frames state, and each frame's place among them."""
    table = frames.stated()
    codes = np.zeros(len(frames), dtype=np.int64)
    for column in table.T:  # much quicker than sorting whole rows
        values, places = np.unique(column, return_inverse=True)
        codes = codes * len(values) + places
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    return [Stated(*row) for row in table[firsts].tolist()], places


def states_of(frames: FrameSet) -> tuple[list[State], np.ndarray]:
    """Return the states that a head learns from these frames, the commonest first, and each frame's place there."""
    stated, places = distinct(frames)
    has_spins = any(item.spin != UNSTATED for item in stated)
    meant = []
    for charge, spin, lowest_spin in stated:
        usual_spin = lowest_spin if has_spins else NO_SPIN
        meant.append((0.0 if charge == UNSTATED else charge, usual_spin if spin == UNSTATED else spin))
    counts: Counter[tuple[float, float]] = Counter()
    for state, count in zip(meant, np.bincount(places).tolist(), strict=True):
        counts[state] += count
    ordered = [state for state, _ in counts.most_common()]
    return [list(state) for state in ordered], np.array([ordered.index(state) for state in meant], dtype=int)[places]


def require_usable_states(frames: FrameSet) -> None:
    """Refuse training frames whose charges or spins differ, unless those are whole charges and multiplicities."""
    states, places = states_of(frames)
    charges, spins = np.reshape(states, (-1, 2)).T
    problems = []
    if len(set(charges)) > 1:
        problems.append((charges % 1 != 0, "a model takes only whole charges"))
    if len(set(spins)) > 1:
        problems.append(((spins % 1 != 0) | (spins < 1), "the spin must be the multiplicity 2S+1, as 1 for a singlet"))
    for is_wrong, rule in problems:
        if is_wrong.any():
            first = is_wrong[places].argmax()
            where = frames.store.locate(frames.rows[first])
            raise InputError(f"{where} has {describe(states[places[first]])}, but {rule}. {_TO_IGNORE}")


def ignored_differences(frames: FrameSet) -> list[str]:
    """Return those of `charge` and `spin` in which the frames differ although the run ignores them."""
    if frames.store.uses_states:
        return []
    charges, spins, _ = frames.column("state").T
    columns = {"charge": charges, "spin": spins}
    return [name for name, values in columns.items() if len(np.unique(values[values != UNSTATED])) > 1]


def known_state(stated: Stated, known: Sequence[State]) -> State:
    """Return the state in `known` that a frame means, or raise FrameError.

    A frame that states no charge is neutral, and one that states no spin has the lowest, unless only one is known.
    """
    charges = {charge for charge, _ in known}
    charge = stated.charge
    if charge == UNSTATED:
        charge = next(iter(charges)) if len(charges) == 1 else 0.0
    spins = [spin for its_charge, spin in known if its_charge == charge]
    spin = stated.spin
    if spin == UNSTATED:
        spin = spins[0] if len(spins) == 1 else stated.lowest_spin
    if spin in spins:
        return [charge, spin]
    if NO_SPIN in spins and spin <= _HIGHEST_USUAL_SPIN:
        return [charge, NO_SPIN]
    asked = describe([charge, NO_SPIN if stated.spin == UNSTATED and not spins else spin])
    raise FrameError(
        f"{asked} is not in the training data, which has {describe_all(known)}. Give one of those as `charge` and "
        "`spin`, or train on frames in that state too."
    )


def places_in(known: Sequence[State], frames: FrameSet) -> np.ndarray:
    """Return the place in `known` of each frame's state, or -1 if it is not there."""
    stated, places = distinct(frames)
    found = np.full(len(stated), -1)
    for number, item in enumerate(stated):
        try:
            found[number] = known.index(known_state(item, known))
        except FrameError:
            continue
    return found[places]


def require_known_states(frames: FrameSet, known_by_head: Mapping[str, Sequence[State]]) -> None:
    """Refuse frames in a state that their head was not trained on. A head that recorded no states takes any."""
    for head, of_head in frames.by_head().items():
        known = known_by_head.get(head)
        if not known:
            continue
        unknown = of_head[places_in(known, of_head) < 0][:1]
        for stated in distinct(unknown)[0]:
            try:
                known_state(stated, known)
            except FrameError as error:
                raise InputError(f"{frames.store.locate(unknown.rows[0])}: {error} {_TO_IGNORE}") from None


def of_each_frame(frames: FrameSet, known_by_head: Mapping[str, Sequence[State]]) -> np.ndarray:
    """Return the known state of each frame, as (frames, 2). It must have one."""
    result = np.zeros((len(frames), 2))
    heads = frames.store.head_of(frames.rows)
    for head in np.unique(heads):
        known = known_by_head[frames.store.heads[head]]
        result[heads == head] = np.array(known)[places_in(known, frames[heads == head])]
    return result


def describe(state: State) -> str:
    charge, spin = state
    return f"charge {charge:g}" if spin == NO_SPIN else f"charge {charge:g} with spin {spin:g}"


def describe_all(states: Iterable[State]) -> str:
    texts = [describe(state) for state in sorted(states)]
    more = f" and {len(texts) - _MOST_NAMED} more" if len(texts) > _MOST_NAMED else ""
    return ", ".join(texts[:_MOST_NAMED]) + more
