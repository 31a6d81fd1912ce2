"""How close and how crowded the atoms of the training frames get. The repulsive core and the report rest on that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from hvdtrain.data import plan
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Potential
from hvdtrain.models.repulsive_core import Crowding, Known, RepulsiveCore
from hvdtrain.runtime.errors import Interruption
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, SingleProcess
from hvdtrain.targets import ENERGY

_EDGES_PER_BATCH = 100_000
_FEW_FRAMES = 50  # with fewer, the next frame is too likely to go beyond them
_SAMPLE_ATOMS = (200, 2000)  # the usual and the utmost size of a frame that the report simulates


@dataclass(frozen=True)
class Coverage:
    """The content of coverage.json."""

    pairs: list[list[Any]]  # two elements and their shortest distance in Å, the commonest pair first
    crowding: dict[str, float]  # each element's largest, in eV
    rare: list[str]  # the elements of few frames
    samples: list[dict[str, Any]]  # a few structures, which need not be training frames

    def widen_core(self, model: Potential, replayed: "Coverage | None" = None, earlier: Known | None = None) -> None:
        """Fit the model's core, if it has one, to be idle on these frames, the replayed ones and an earlier model's."""
        core = model.term(RepulsiveCore)
        if core is None:
            return
        limits: dict[str, float] = {}
        shortest: dict[tuple[str, str], float] = {}
        for coverage in filter(None, (self, replayed)):
            most = max(coverage.crowding.values())
            for symbol, crowding in coverage.crowding.items():
                limit = most if symbol in coverage.rare else crowding
                limits[symbol] = max(limit, limits.get(symbol, 0.0))
            for first, second, distance in coverage.pairs:
                shortest[first, second] = min(distance, shortest.get((first, second), distance))
        core.fit(limits, shortest, earlier)


def measure_coverage(
    dataset: Dataset, cutoff: float, ranks: Ranks, reason_to_stop: Callable[[], str | None]
) -> Coverage:
    """Over every training frame, since a sample would miss the few that were added for their short distances."""
    coverage = coverage_of(dataset.train, cutoff, ranks, reason_to_stop)
    return replace(coverage, samples=_samples(dataset.validation) or _samples(dataset.train))


def coverage_of(
    frames: FrameSet, cutoff: float, ranks: Ranks, reason_to_stop: Callable[[], str | None] = lambda: None
) -> Coverage:
    """The coverage of any frames, without samples. Each pair names the lighter element first."""
    elements = [chemical_symbols[number] for number in sorted(frames.first_frames_by_element())]
    parts = list(plan.micro_batches(frames, _EDGES_PER_BATCH))
    own = [parts[place] for place in ranks.share(np.array([plan.costs(part).sum() for part in parts]))]
    found = ranks.gather([*_extremes(own, elements, cutoff, ranks.size, reason_to_stop), reason_to_stop()])
    shortest, counts, crowding, frame_counts, reasons = zip(*found, strict=True)
    if reason := next(filter(None, reasons), None):
        raise Interruption(reason)
    lengths, totals, size = np.min(shortest, axis=0), np.sum(counts, axis=0), len(elements)
    commonest = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist()
    rare = np.sum(frame_counts, axis=0) < _FEW_FRAMES
    return Coverage(
        pairs=[[elements[pair // size], elements[pair % size], float(lengths[pair])] for pair in commonest],
        crowding=dict(zip(elements, np.max(crowding, axis=0).tolist(), strict=True)),
        rare=[symbol for symbol, is_rare in zip(elements, rare, strict=True) if is_rare],
        samples=[],
    )


def _extremes(
    parts: Sequence[FrameSet], elements: list[str], cutoff: float, ranks: int, reason_to_stop: Callable[[], str | None]
) -> list[list[float]]:
    """By pair of elements, the shortest distance and the count. By element, the largest crowding and its frames."""
    build = BatchBuilder(elements, cutoff, torch.float64, [ENERGY], (), SingleProcess(), None)
    measure, size = Crowding(elements, cutoff), len(elements)
    shortest, counts, crowding, frames = np.full(size**2, cutoff), np.zeros(size**2), np.zeros(size), np.zeros(size)
    with Progress("Measuring distances", len(parts), ranks) as progress:
        for part in parts:
            if reason_to_stop():
                break
            graph = build(part).graph
            species, (first, second) = graph.species.numpy(), graph.pair_species.numpy()
            pairs = np.minimum(first, second) * size + np.maximum(first, second)
            np.minimum.at(shortest, pairs, graph.pair_vectors.norm(dim=1).numpy())
            np.maximum.at(crowding, species, measure(graph).numpy())
            counts += np.bincount(pairs, minlength=size**2)
            frames += np.bincount(np.unique(graph.batch.numpy() * size + species) % size, minlength=size)
            progress.advance()
    return [values.tolist() for values in (shortest, counts, crowding, frames)]


def _samples(frames: FrameSet) -> list[dict[str, Any]]:
    """The frames with the smallest, the median and the largest forces."""
    choices = (frames[(frames.column("edges") > 0) & (frames.column("atoms") <= most)] for most in _SAMPLE_ATOMS)
    if (usable := next(filter(len, choices), None)) is None:
        return []
    order = np.argsort(usable.column("force_squares") / usable.column("atoms"), kind="stable")
    store, samples = frames.store, []
    for row in dict.fromkeys(usable.rows[order[[0, len(order) // 2, -1]]].tolist()):
        (index,), numbers, atoms = store.read(np.array([row]))
        geometry = {"numbers": numbers, "positions": atoms["position"], "cell": index["cell"], "pbc": index["pbc"]}
        about = {"name": store.locate(row), "head": store.heads[store.head_of(np.array([row]))[0]]}
        samples.append(about | {"atoms": {name: values.tolist() for name, values in geometry.items()}})
    return samples
