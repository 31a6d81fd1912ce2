"""How close and how crowded the atoms of the training frames get. The repulsive core and the report rest on that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols

from hvdtrain.data import plan
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.electronic_state import Stated
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Potential
from hvdtrain.models.repulsive_core import Crowding, Known, RepulsiveCore
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, SingleProcess
from hvdtrain.targets import ENERGY
from hvdtrain.training.stopping import interrupt_if_any

ReasonToStop = Callable[[], str | None]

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

    def fit_core(self, model: Potential, replayed: "Coverage | None" = None, earlier: Known | None = None) -> None:
        """Fit the model's core, if it has one, to be idle on these frames, the replayed ones and an earlier model's."""
        core = model.term(RepulsiveCore)
        if core is None:
            return
        limits: dict[str, float] = {}
        shortest: dict[tuple[str, str], float] = {}
        for coverage in [self] if replayed is None else [self, replayed]:
            largest = max(coverage.crowding.values())
            for symbol, crowding in coverage.crowding.items():
                limit = largest if symbol in coverage.rare else crowding
                limits[symbol] = max(limit, limits.get(symbol, 0.0))
            for first, second, distance in coverage.pairs:
                shortest[first, second] = min(distance, shortest.get((first, second), distance))
        core.fit(limits, shortest, earlier)


class _Extremes(NamedTuple):
    """What one rank finds in its share of the frames. A pair of elements has the place first * elements + second."""

    shortest: list[float]  # by pair of elements
    pair_counts: list[float]
    crowding: list[float]  # by element, the largest
    frame_counts: list[float]


def measure_coverage(dataset: Dataset, cutoff: float, ranks: Ranks, reason_to_stop: ReasonToStop) -> Coverage:
    """The coverage of every training frame. A sample would miss the few that were added for their short distances."""
    coverage = coverage_of(dataset.train, cutoff, ranks, reason_to_stop)
    return replace(coverage, samples=_samples(dataset.validation) or _samples(dataset.train))


def coverage_of(frames: FrameSet, cutoff: float, ranks: Ranks, reason_to_stop: ReasonToStop = lambda: None) -> Coverage:
    """The coverage of any frames, without samples. Each pair names the lighter element first."""
    elements = [chemical_symbols[number] for number in sorted(frames.first_frames_by_element())]
    batches = list(plan.micro_batches(frames, _EDGES_PER_BATCH))
    costs = np.array([plan.costs(batch).sum() for batch in batches])
    share = [batches[place] for place in ranks.share(costs)]
    local = _extremes(share, elements, cutoff, ranks.size, reason_to_stop)
    reports: list[Any] = ranks.gather({"extremes": local, "reason": reason_to_stop()})
    interrupt_if_any([report["reason"] for report in reports])

    by_rank = [_Extremes(*report["extremes"]) for report in reports]
    shortest = np.min([extremes.shortest for extremes in by_rank], axis=0)
    pair_counts = np.sum([extremes.pair_counts for extremes in by_rank], axis=0)
    crowding = np.max([extremes.crowding for extremes in by_rank], axis=0)
    frame_counts = np.sum([extremes.frame_counts for extremes in by_rank], axis=0)

    pairs = []
    for place in np.argsort(-pair_counts, kind="stable")[: np.count_nonzero(pair_counts)].tolist():
        first, second = divmod(place, len(elements))
        pairs.append([elements[first], elements[second], float(shortest[place])])
    return Coverage(
        pairs=pairs,
        crowding=dict(zip(elements, crowding.tolist(), strict=True)),
        rare=[symbol for symbol, count in zip(elements, frame_counts, strict=True) if count < _FEW_FRAMES],
        samples=[],
    )


def _extremes(
    batches: Sequence[FrameSet], elements: list[str], cutoff: float, rank_count: int, reason_to_stop: ReasonToStop
) -> _Extremes:
    build = BatchBuilder(elements, cutoff, torch.float64, [ENERGY], (), SingleProcess(), None)
    crowding_of = Crowding(elements, cutoff)
    size = len(elements)
    shortest, pair_counts = np.full(size**2, cutoff), np.zeros(size**2)
    crowding, frame_counts = np.zeros(size), np.zeros(size)
    with Progress("Measuring distances", len(batches), rank_count) as progress:
        for frames in batches:
            if reason_to_stop():
                break
            graph = build(frames).graph
            species = graph.species.numpy()
            first, second = graph.pair_species.numpy()
            pair_places = np.minimum(first, second) * size + np.maximum(first, second)
            np.minimum.at(shortest, pair_places, graph.pair_vectors.norm(dim=1).numpy())
            np.maximum.at(crowding, species, crowding_of(graph).numpy())
            pair_counts += np.bincount(pair_places, minlength=size**2)
            once_per_frame = np.unique(graph.batch.numpy() * size + species) % size
            frame_counts += np.bincount(once_per_frame, minlength=size)
            progress.advance()
    return _Extremes(shortest.tolist(), pair_counts.tolist(), crowding.tolist(), frame_counts.tolist())


def _samples(frames: FrameSet) -> list[dict[str, Any]]:
    """Of the frames that are small enough to simulate, those with the smallest, the median and the largest forces."""
    for most_atoms in _SAMPLE_ATOMS:
        usable = frames[(frames.column("edges") > 0) & (frames.column("atoms") <= most_atoms)]
        if len(usable):
            order = np.argsort(usable.column("force_squares") / usable.column("atoms"), kind="stable")
            places = dict.fromkeys(order[[0, len(order) // 2, -1]].tolist())
            return [_as_sample(usable[[place]]) for place in places]
    return []


def _as_sample(frame: FrameSet) -> dict[str, Any]:
    store = frame.store
    (entry,), numbers, atoms = store.read(frame.rows)
    geometry = {"numbers": numbers, "positions": atoms["position"], "cell": entry["cell"], "pbc": entry["pbc"]}
    info = Stated(*frame.stated()[0].tolist()).as_info()
    return {
        "name": store.locate(frame.rows[0]),
        "head": store.heads[store.head_of(frame.rows)[0]],
        "atoms": {name: values.tolist() for name, values in geometry.items()} | {"info": info},
    }
