"""The statistics of the training frames, from which a new model takes its elements, shifts and scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.data import reference_energies
from hvdtrain.data.reference_energies import Given
from hvdtrain.data.states import State, places_in, states_of
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.targets import ENERGY

FITTED = "a least-squares fit"

_SMALLEST_SCALE = 1e-6
_SHORTEST_BOND = 0.7  # Å


@dataclass(frozen=True)
class HeadStatistics:
    """The reference energies of one head, and the size of what they leave for the network to learn."""

    elements: list[str]  # those of its frames, and those of other heads' for which it is given a reference energy
    reference_energies: list[float]
    reference_sources: list[str]
    undetermined: list[str]  # elements whose fitted energy the data leave open
    states: list[State]  # the commonest first; none if charge and spin are ignored
    state_energies: list[float]
    residual_mean: float  # eV/atom, after the reference energies
    residual_rms: float
    scale: float  # of the network's output


@dataclass(frozen=True)
class Statistics:
    """What a new model takes from its training frames."""

    elements: list[str]
    average_neighbours: float
    bond_length: float  # in Å, between the closest atoms of a typical frame
    heads: dict[str, HeadStatistics]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Statistics":
        """Undo `dataclasses.asdict`."""
        heads = {head: HeadStatistics(**of_head) for head, of_head in values["heads"].items()}
        return cls(values["elements"], values["average_neighbours"], values["bond_length"], heads)

    @property
    def states(self) -> dict[str, list[State]]:
        return {head: of_head.states for head, of_head in self.heads.items() if of_head.states}

    def residuals(self, frames: FrameSet, head: str) -> tuple[FrameSet, np.ndarray]:
        """Return those of a head's frames that have an energy, and what the network has to give of it per atom."""
        frames = frames.having(ENERGY)
        totals = frames.column("energy")
        of_head = self.heads[head]
        if of_head.states:
            totals = totals - np.array(of_head.state_energies)[places_in(of_head.states, frames)]
        energies = np.array(self.reference_energies(head))
        return frames, reference_energies.residuals(frames, totals, self.elements, energies)

    def reference_energies(self, head: str) -> list[float]:
        """Return a head's energy for every element. One that it lacks has the value of the first head that has it."""
        energies: dict[str, float] = {}
        for of_head in [self.heads[head], *self.heads.values()]:
            for symbol, energy in zip(of_head.elements, of_head.reference_energies, strict=True):
                energies.setdefault(symbol, energy)
        return [energies[symbol] for symbol in self.elements]


def statistics_of(train: FrameSet, references: Mapping[str, Given]) -> Statistics:
    """Measure the training frames. `references` has, by head, the reference energies that need no fit."""
    elements = _elements(train)
    return Statistics(
        elements=elements,
        average_neighbours=max(1.0, float(train.column("edges").sum() / train.column("atoms").sum())),
        bond_length=_bond_length(train),
        heads={head: _of_head(frames, elements, references[head]) for head, frames in train.by_head().items()},
    )


def _of_head(frames: FrameSet, all_elements: list[str], references: Given) -> HeadStatistics:
    present = _elements(frames)
    elements = [symbol for symbol in all_elements if symbol in present or symbol in references.energies]
    states, places = states_of(frames)
    labelled, places = frames.having(ENERGY), places[frames.has(ENERGY)]
    totals = labelled.column("energy")
    state_energies = reference_energies.fit_state_energies(labelled, totals, elements, places, len(states))
    totals = totals - state_energies[places]
    energies, undetermined = reference_energies.fit_the_rest(labelled, totals, elements, references.energies)
    residuals = reference_energies.residuals(labelled, totals, elements, energies)
    mean = float(residuals.mean()) if len(residuals) else 0.0
    spread = float(residuals.std()) if len(residuals) else 0.0
    return HeadStatistics(
        elements=elements,
        reference_energies=energies.tolist(),
        reference_sources=[references.source if symbol in references.energies else FITTED for symbol in elements],
        undetermined=undetermined,
        states=states if frames.store.uses_states else [],
        state_energies=state_energies.tolist(),
        residual_mean=mean,
        residual_rms=math.hypot(mean, spread),
        scale=_output_scale(frames.force_rms(), spread),
    )


def _bond_length(frames: FrameSet) -> float:
    """Return the closest pair of the median atom's frame. A few large cells may have most of the force labels."""
    frames = frames[frames.column("edges") > 0]
    if not len(frames):
        return _SHORTEST_BOND
    return max(round(frames.median_over_atoms(frames.column("closest_pair")), 2), _SHORTEST_BOND)


def _output_scale(force_rms: float | None, energy_spread: float) -> float:
    """Return the size of the forces, or failing that the spread of the energies per atom, or failing that 1."""
    if force_rms and force_rms > _SMALLEST_SCALE:
        return force_rms
    if energy_spread > _SMALLEST_SCALE:
        return energy_spread
    return 1.0


def _elements(frames: FrameSet) -> list[str]:
    return [chemical_symbols[number] for number in frames.first_frames_by_element()]
