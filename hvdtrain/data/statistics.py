"""What a new model takes from its training frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ase.data import chemical_symbols

from hvdtrain.data import reference_energies
from hvdtrain.data.reference_energies import Given
from hvdtrain.data.store.prepared import FrameSet

FITTED = "a least-squares fit"


@dataclass(frozen=True)
class HeadStatistics:
    elements: list[str]  # those of its frames, and those of other heads' for which it is given a reference energy
    reference_energies: list[float]
    reference_sources: list[str]
    undetermined: list[str]  # elements whose fitted energy the data leave open
    residual_mean: float  # eV/atom, after the reference energies
    residual_rms: float
    scale: float  # of the network's output


@dataclass(frozen=True)
class Statistics:
    elements: list[str]
    average_neighbours: float
    heads: dict[str, HeadStatistics]

    def reference_energies(self, head: str) -> list[float]:
        """Of all elements. One that the head lacks has the value of the first head that has it."""
        values: dict[str, float] = {}
        for own in (*reversed(self.heads.values()), self.heads[head]):
            values.update(zip(own.elements, own.reference_energies, strict=True))
        return [values[symbol] for symbol in self.elements]


def statistics_of(train: FrameSet, given: Mapping[str, Given]) -> Statistics:
    elements = _elements(train)
    return Statistics(
        elements=elements,
        average_neighbours=max(1.0, float(train.column("edges").sum() / train.column("atoms").sum())),
        heads={head: _of_head(frames, elements, given[head]) for head, frames in train.by_head().items()},
    )


def _of_head(frames: FrameSet, all_elements: list[str], given: Given) -> HeadStatistics:
    present = _elements(frames)
    elements = [symbol for symbol in all_elements if symbol in present or symbol in given.energies]
    energies, undetermined = reference_energies.fit_the_rest(frames, elements, given.energies)
    residuals = reference_energies.residuals(frames, elements, energies)[1]
    mean, spread = (float(residuals.mean()), float(residuals.std())) if len(residuals) else (0.0, 0.0)
    return HeadStatistics(
        elements=elements,
        reference_energies=energies.tolist(),
        reference_sources=[given.source if symbol in given.energies else FITTED for symbol in elements],
        undetermined=undetermined,
        residual_mean=mean,
        residual_rms=math.hypot(mean, spread),
        scale=next((scale for scale in (frames.force_rms() or 0.0, spread) if scale > 1e-6), 1.0),
    )


def _elements(frames: FrameSet) -> list[str]:
    return [chemical_symbols[number] for number in frames.first_frames_by_element()]
