"""Turning stored frames into tensors, ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from ase.data import atomic_numbers
from torch import Tensor

from hvdtrain.data.neighbours import find_pairs
from hvdtrain.data.store import ELEMENT_SLOTS, FrameSet
from hvdtrain.graph import Graph

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Batch:
    """Frames as a graph, with their labels in one flat list: energies, then forces, then stresses."""

    frames: FrameSet
    graph: Graph
    volumes: Tensor | None  # None when no stress is wanted
    atoms: Tensor  # (frames,)
    targets: Tensor  # float64: eV/atom, eV/Å, eV/Å³; zero where there is no label
    loss_weights: Tensor  # of each target; zero where there is no label
    weights: np.ndarray  # of each target, as the files give them
    labelled: np.ndarray  # of each target
    quantities: np.ndarray  # of each target, its position in QUANTITIES
    species: np.ndarray  # (atoms,)

    def owners(self) -> np.ndarray:
        """Of each target, the position of its frame."""
        frames = np.arange(len(self.frames))
        stresses = 0 if self.volumes is None else 6
        return np.concatenate([frames, frames.repeat(3 * self.frames.column("atoms")), frames.repeat(stresses)])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        volumes = None if self.volumes is None else change(self.volumes)
        tensors = {name: change(getattr(self, name)) for name in ("atoms", "targets", "loss_weights")}
        return replace(self, graph=self.graph.map(change), volumes=volumes, **tensors)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else self.map(lambda tensor: tensor.to(device, non_blocking=True))


def species_table(elements: Sequence[str]) -> np.ndarray:
    """By atomic number, the position in `elements`, or -1."""
    table = np.full(ELEMENT_SLOTS, -1)
    table[[atomic_numbers[symbol] for symbol in elements]] = range(len(elements))
    return table


class BatchBuilder:
    def __init__(self, elements: Sequence[str], cutoff: float, dtype: torch.dtype, device: torch.device) -> None:
        self._species = species_table(elements)
        self._cutoff, self._dtype, self._device = cutoff, dtype, device
        # A GPU outruns one thread; on the CPU, more would only take cores from the model.
        self.threads = min(4, torch.get_num_threads()) if device.type == "cuda" else 1

    def __call__(self, frames: FrameSet, factors: Sequence[float] = (1, 1, 1), stress: bool = False) -> Batch:
        """`factors` multiply each quantity's weights in the loss. `stress` asks for stress even without a label."""
        store, index = frames.store, frames.store.index[frames.rows]
        rows = store.atom_rows(frames.rows)
        species, atoms = self._species[store.numbers[rows]], store.atoms[rows]
        ends = np.cumsum(index["atoms"]).tolist()
        spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        positions = np.ascontiguousarray(atoms["position"])
        pairs = [
            find_pairs(positions[span], cell, pbc, self._cutoff)
            for span, cell, pbc in zip(spans, index["cell"], index["pbc"], strict=True)
        ]

        stress = stress or bool(index["labelled"][:, 2].any())
        ones = np.ones(len(frames), dtype=np.int64)
        sizes = np.concatenate([ones, 3 * index["atoms"], 6 * stress * ones])
        labelled = np.repeat(index["labelled"].T.ravel(), sizes)
        weights = np.repeat(index["weights"].T.ravel(), sizes)
        quantities = np.repeat(np.arange(3).repeat(len(frames)), sizes)
        targets = [index["energy"] / index["atoms"], atoms["force"], index["stress"][: stress * len(frames)]]
        batch = Batch(
            frames=frames,
            graph=Graph.join([species[span] for span in spans], pairs, self._dtype),
            # An infinite volume gives a molecule a stress of zero, where a volume of zero would give NaN.
            volumes=torch.from_numpy(np.where(index["volume"] > 0, index["volume"], np.inf)) if stress else None,
            atoms=torch.from_numpy(index["atoms"].astype(np.float64)),
            targets=torch.from_numpy(np.concatenate(targets, axis=None)),
            loss_weights=torch.from_numpy(weights * labelled * np.take(factors, quantities)),
            weights=weights,
            labelled=labelled,
            quantities=quantities,
            species=species,
        )
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0 and would make a context there
            return batch.map(Tensor.pin_memory)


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
