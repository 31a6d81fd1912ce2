"""Turning stored frames into tensors, ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from ase.data import atomic_numbers
from torch import Tensor

from hvdtrain.data.states import State, of_each_frame
from hvdtrain.data.store.prepared import ELEMENT_SLOTS, FrameSet
from hvdtrain.geometry.graph import Graph, Pairs
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.geometry.padding import Size, extended, padded_graph
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import CHARGE, HEAD, SPIN, TARGETS, Target

T = TypeVar("T")
R = TypeVar("R")

_NO_PAIRS = Pairs(np.zeros((0, 2), dtype=np.int64), np.zeros((0, 3)))


@dataclass(frozen=True)
class Batch:
    """Frames as a graph, with their labels in one flat list, target by target."""

    frames: FrameSet
    graph: Graph
    targets: list[Target]
    volumes: Tensor | None  # None unless a target needs the cell
    atoms: Tensor  # (frames,)
    labels: Tensor  # float64, in each target's unit; zero where there is none
    loss_weights: Tensor  # zero where there is no label
    # These describe each entry of `labels`, apart from any padding.
    weights: np.ndarray  # as the files and the config give them
    labelled: np.ndarray
    target_index: np.ndarray  # in TARGETS
    frame_index: np.ndarray  # in `frames`
    species_index: np.ndarray  # of the entry's atom, or -1
    shared_by: Ranks | None = None  # the ranks that split its one frame; its graph then has no pairs

    @property
    def counts_here(self) -> bool:
        """Whether this rank records the errors. All get the prediction for a split frame, and only one may."""
        return self.shared_by is None or self.shared_by.is_writer

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The same batch with `change` applied to each tensor."""
        volumes = None if self.volumes is None else change(self.volumes)
        return replace(
            self,
            graph=self.graph.map(change),
            volumes=volumes,
            atoms=change(self.atoms),
            labels=change(self.labels),
            loss_weights=change(self.loss_weights),
        )

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else self.map(lambda tensor: tensor.to(device, non_blocking=True))

    @property
    def is_padded(self) -> bool:
        return self.graph.frames > len(self.frames)

    def padded(self, size: Size, cutoff: float) -> "Batch":
        """The batch padded to a size that a CUDA graph can replay. The added labels have no weight in the loss."""
        padded = replace(self, graph=padded_graph(self.graph, size, cutoff))

        def by_target(values: Tensor) -> Tensor:
            parts = zip(values.split(self._counts()), padded._counts(), strict=True)
            return torch.cat([extended(part, count, 0) for part, count in parts])

        return replace(
            padded,
            volumes=None if self.volumes is None else extended(self.volumes, size.frames, 1),
            atoms=extended(self.atoms, size.frames, 1),
            labels=by_target(self.labels),
            loss_weights=by_target(self.loss_weights),
        )

    def without_padding(self, errors: Tensor) -> Tensor:
        """The errors of the real labels alone."""
        if not self.is_padded:
            return errors
        parts = zip(errors.split(self._counts()), self.targets, strict=True)
        return torch.cat([part[: int(self.frames.sizes(target).sum())] for part, target in parts])

    def _counts(self) -> list[int]:
        """How many labels each target has, with those of any padding."""
        atoms, frames = len(self.graph.species), self.graph.frames
        return [target.components * (atoms if target.per_atom else frames) for target in self.targets]


def species_table(elements: Sequence[str]) -> np.ndarray:
    """A table from an atomic number to its element's place in `elements`, or to -1."""
    table = np.full(ELEMENT_SLOTS, -1)
    table[[atomic_numbers[symbol] for symbol in elements]] = range(len(elements))
    return table


class BatchBuilder:
    """Reads frames from their store, finds their neighbours, and makes a Batch of them for one model."""

    def __init__(
        self,
        elements: Sequence[str],
        cutoff: float,
        dtype: torch.dtype,
        targets: Sequence[Target],
        heads: Sequence[str],
        ranks: Ranks,
        split_above: int | None,
        states: Mapping[str, Sequence[State]] | None = None,
    ) -> None:
        """`targets` are those that the model predicts, and `states` each head's if the model takes them as inputs."""
        self._states = states
        self._species = species_table(elements)
        self._cutoff = cutoff
        self._dtype = dtype
        self._targets = targets
        self._heads = heads
        self._ranks = ranks
        self._split_above = split_above if split_above and ranks.size > 1 else np.inf
        # A GPU outruns one thread; on the CPU, more would only take cores from the model.
        self.threads = min(4, torch.get_num_threads()) if ranks.device.type == "cuda" else 1

    def set_aside_split(self, frames: FrameSet) -> tuple[list[FrameSet], FrameSet]:
        """Each frame that all ranks must take together, and the rest."""
        large = frames.column("edges") > self._split_above
        return [frames[[place]] for place in np.flatnonzero(large)], frames[~large]

    def __call__(
        self,
        frames: FrameSet,
        factors: Mapping[str, float] | None = None,
        everything: bool = False,
        size_for: Callable[[Graph], Size | None] | None = None,
    ) -> Batch:
        """The batch of some frames. `factors` multiply each target's weights in the loss.

        Stress costs extra, so it is left out of a batch without such a label, unless `everything` is wanted.
        `size_for` may give a size to pad to.
        """
        index, numbers, atoms = frames.store.read(frames.rows)
        species = self._species[numbers]
        is_split = index["edges"].max() > self._split_above
        targets = [
            target for target in self._targets if everything or not target.needs_cell or frames.has(target).any()
        ]

        sizes = [frames.sizes(target) for target in targets]
        counts = [int(size.sum()) for size in sizes]
        frame_index = np.concatenate([np.arange(len(frames)).repeat(size) for size in sizes])
        target_index = np.repeat([TARGETS.index(target) for target in targets], counts)
        labelled = index["labelled"][frame_index, target_index]
        weights = index["weights"][frame_index, target_index] * frames.store.weight_of(frames.rows)[frame_index]
        label_factors = np.repeat([factors[target.name] if factors else 1.0 for target in targets], counts)
        # An infinite volume gives a molecule a stress of zero, where a volume of zero would give NaN.
        volumes = torch.from_numpy(np.where(index["volume"] > 0, index["volume"], np.inf))
        batch = Batch(
            frames=frames,
            graph=self._graph(frames, index, species, atoms["position"], is_split),
            targets=targets,
            volumes=volumes if any(target.needs_cell for target in targets) else None,
            atoms=torch.from_numpy(index["atoms"].astype(np.float64)),
            labels=torch.from_numpy(np.concatenate([_labels(target, index, atoms) for target in targets])),
            loss_weights=torch.from_numpy(weights * labelled * label_factors),
            weights=weights,
            labelled=labelled,
            target_index=target_index,
            frame_index=frame_index,
            species_index=np.concatenate([_species_of_labels(target, species, len(frames)) for target in targets]),
            shared_by=self._ranks if is_split else None,
        )
        padded_size = size_for(batch.graph) if size_for and not is_split else None
        if padded_size:
            batch = batch.padded(padded_size, self._cutoff)
        if self._ranks.device.type != "cuda":
            return batch
        with torch.cuda.device(self._ranks.device):  # a new thread starts on GPU 0 and would make a context there
            return batch.map(Tensor.pin_memory)

    def _graph(
        self, frames: FrameSet, index: np.ndarray, species: np.ndarray, positions: np.ndarray, is_split: bool
    ) -> Graph:
        spans = [slice(start, end) for start, end in pairwise([0, *np.cumsum(index["atoms"]).tolist()])]
        if is_split:  # its pairs need the other ranks, which a thread cannot ask
            pairs = [_NO_PAIRS] * len(spans)
        else:
            positions = np.ascontiguousarray(positions)
            geometries = zip(spans, index["cell"], index["pbc"], strict=True)
            pairs = [find_pairs(positions[span], cell, pbc, self._cutoff) for span, cell, pbc in geometries]
        inputs = {HEAD: frames.head_index(self._heads)} if len(self._heads) > 1 else {}
        if self._states:
            inputs[CHARGE], inputs[SPIN] = of_each_frame(frames, self._states).round().T
        return Graph.join([species[span] for span in spans], pairs, self._dtype, inputs)


def _labels(target: Target, index: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """A target's labels in a flat array, from the frames' rows of the store."""
    values = atoms[target.name] if target.per_atom else index[target.name]
    if target.extensive:
        values = (values.T / index["atoms"]).T
    return values.ravel()


def _species_of_labels(target: Target, species: np.ndarray, frames: int) -> np.ndarray:
    if target.per_atom:
        return species.repeat(target.components)
    return np.full(frames * target.components, -1)


def built_ahead(build: Callable[[T], R], items: Iterable[T], threads: int = 1) -> Iterator[R]:
    """`map(build, items)`, working ahead in threads. Forking is unsafe once Horovod or CUDA has started."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="hvdtrain-batches")
    try:
        for item in items:
            pending.append(pool.submit(build, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
