"""Padding graphs to a few sizes, since a CUDA graph replays only the shapes that it has recorded.

The added atoms are a frame of their own, and the added pairs join each of them to itself beyond the cutoff.
"""

import logging
import math
import threading
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hvdtrain.geometry.graph import Graph

log = logging.getLogger(__name__)

MOST_SIZES = 32
MOST_PAIRS = 100_000  # with more, the device is slower than the launches, and padding would only add to its work
MOST_PAIRS_PER_ADDED_ATOM = 128  # one Triton program goes through all pairs of an atom


class Size(NamedTuple):
    """The four numbers that decide the shapes of a graph's tensors."""

    pairs: int
    atoms: int
    frames: int
    species: int

    @classmethod
    def of(cls, graph: Graph) -> "Size":
        return cls(len(graph.pair_vectors), len(graph.species), graph.frames, len(graph.present_species))

    def suits(self, real: "Size") -> bool:
        """Whether it holds `real` without much waste."""
        return (
            real.atoms < self.atoms <= 1.5 * real.atoms + 128
            and real.pairs <= self.pairs <= 1.5 * real.pairs + 2048
            and self.pairs - real.pairs <= MOST_PAIRS_PER_ADDED_ATOM * (self.atoms - real.atoms)
            and real.frames < self.frames
            and real.species <= self.species
        )


class Sizes:
    """The padded sizes that are in use. Several threads may choose from them at once."""

    def __init__(self, elements: int) -> None:
        self._elements = elements
        self._sizes: list[Size] = []
        self._lock = threading.Lock()

    def choose(self, real: Size) -> Size | None:
        """Return the size to pad a graph to, or None if it is to stay as it is."""
        if not real.atoms or real.pairs > MOST_PAIRS:
            return None
        with self._lock:
            size = min((size for size in self._sizes if size.suits(real)), default=None)
            if size is None and len(self._sizes) < MOST_SIZES:
                size = self._with_room(real)
                self._sizes.append(size)
                if len(self._sizes) == MOST_SIZES:
                    log.info("CUDA graphs have all their %d sizes. Any other size uses plain launches.", MOST_SIZES)
            return size

    def _with_room(self, real: Size) -> Size:
        """Return a size with room to spare, so that similar graphs share it."""
        added_pairs = real.pairs // 8 + 128
        added_atoms = max(real.atoms // 8 + 16, math.ceil(added_pairs / MOST_PAIRS_PER_ADDED_ATOM))
        species = min(real.species * 3 // 2 + 2, self._elements)
        return Size(real.pairs + added_pairs, real.atoms + added_atoms, 2 * real.frames + 1, species)


def extended(tensor: Tensor, rows: int, value: float) -> Tensor:
    """Return the tensor with rows of `value` appended, so that it has `rows` of them."""
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])


def padded_graph(graph: Graph, size: Size, cutoff: float) -> Graph:
    """Return the graph padded to `size`. It must be on the CPU."""
    real = Size.of(graph)
    first_species = int(graph.present_species[0])
    owners = real.atoms + torch.arange(size.pairs - real.pairs, device="cpu") % (size.atoms - real.atoms)
    inputs = {}
    for frame_input, values in graph.inputs.items():
        inputs[frame_input] = extended(values, size.frames, frame_input.default)
    return replace(
        graph,
        species=extended(graph.species, size.atoms, first_species),
        batch=extended(graph.batch, size.atoms, real.frames),
        pair_index=torch.cat([graph.pair_index, owners.expand(2, -1)], dim=1),
        pair_vectors=extended(graph.pair_vectors, size.pairs, cutoff),  # √3 cutoffs long
        frames=size.frames,
        present_species=extended(graph.present_species, size.species, first_species),
        present_index=extended(graph.present_index, size.atoms, 0),
        inputs=inputs,
    )
