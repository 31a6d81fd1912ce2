"""The repulsive core, which takes over from the network where atoms are more crowded than in any training frame.

A network is a polynomial of high order in its inputs, so out there it can fall faster than any added repulsion rises.
It is therefore faded out, and not added to. The core does nothing on the training frames, so training leaves it out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor

from hvdtrain.geometry.graph import Graph
from hvdtrain.models.terms import Energies, Inner, Scales, Term
from hvdtrain.models.zbl import Zbl, ZblForm, sums_over_pairs

# These are part of the model format.
_ONSET = 1.4  # times the training frames' largest crowding. The network is gone at twice that.
_LEAST_ONSET = 0.1  # eV
_FLOOR_START, _FLOOR_DEPTH = 0.9, 0.1  # of a pair's floor

# A floor lies at the pair's shortest training distance, but never so high that it could flatten a bond which training
# lacked. These are fractions of the sum of the covalent radii.
_HIGHEST_FLOOR = 0.8  # triple bonds have 0.77, and a floor starts to act at 0.72
_CONTACT = 1.25  # a pair that never came this close may form any bond
_FLOOR_WITHOUT_CONTACT = 0.6  # the shortest bonds, as in Cr2

# In eV. Ordinary matter stays below a tenth of this, and beyond it ZBL is a fair description.
_LIMIT_IF_UNKNOWN = 100.0

_BINS = 512  # of the squared distance, in the table that bounds the crowding
_MOST_TABLED_ELEMENTS = 16


class Blend(NamedTuple):
    """The way in which the core mixes the network's energies with its wall, for one graph."""

    trust: Tensor  # (atoms,), the network's share
    wall: Tensor  # (atoms,), in eV
    vectors: Tensor  # the pairs as the network sees them
    depths: Tensor  # (atoms,), how far each is inside the core: 0 outside, and 1 or more where the network is blind


class Known(NamedTuple):
    """What an earlier model was trained on, as its core's limits and floors. They are 0 where that is not known."""

    elements: list[str]
    limits: Tensor
    floors: Tensor

    @classmethod
    def anything(cls, elements: list[str]) -> "Known":
        """Return the limits and floors of a model whose training frames are not known."""
        limits = torch.zeros(len(elements), dtype=torch.float64)
        return cls(elements, limits, limits.new_zeros(len(elements), len(elements)))


class Crowding(Zbl):
    """An atom's half of its ZBL energy with all neighbours. It grows for one close neighbour and for many near ones."""

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__(elements, cutoff, ZblForm(reach="cutoff"))

    def upper_bound(self, graph: Graph, kinds: Tensor, squares: Tensor) -> Tensor:
        """Return a little more than the crowding, with much less work, from the pairs' kinds and squared lengths."""
        bins = (squares * (_BINS / self.cutoff**2)).long().clamp_(0, _BINS - 1)
        return sums_over_pairs(self._table.index_select(0, bins.add_(kinds, alpha=_BINS)), graph)

    @cached_property
    def _table(self) -> Tensor:
        """The energy where each bin begins, which is its highest, for each kind of pair."""
        species = torch.arange(len(self.charges), device="cpu")
        rows = torch.cartesian_prod(species, species, torch.arange(_BINS, device="cpu")).T.contiguous()
        return self.halves(rows[:2], self.cutoff * (rows[2].float() / _BINS).sqrt())


class RepulsiveCore(Term):
    """A limit to the crowding of each element, and a floor to the distance of each pair of elements."""

    name = "core"
    acts_on_training_frames = False
    limits: Tensor  # (elements,), the largest crowding that the network is trusted to know; 0 for no limit
    floors: Tensor  # (elements, elements), in Å; the network sees no distance far below them; 0 for no floor

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__()
        self._elements = list(elements)
        self.crowding = Crowding(elements, cutoff)
        self.register_buffer("limits", torch.zeros(len(elements), dtype=torch.float64))
        self.register_buffer("floors", torch.zeros(len(elements), len(elements), dtype=torch.float64))

    def fit(
        self, limits: Mapping[str, float], shortest: Mapping[tuple[str, str], float], earlier: Known | None = None
    ) -> None:
        """Set the limits and floors so that the core is idle on the training frames.

        `limits` has each element's largest crowding in those frames, and `shortest` each pair's shortest distance. The
        core also stays idle on the frames of an `earlier` model.
        """
        radii = self.floors.new_tensor([covalent_radii[atomic_numbers[symbol]] for symbol in self._elements])
        bonds = radii[:, None] + radii[None, :]
        distances = torch.full_like(bonds, torch.inf)
        for (first, second), distance in shortest.items():
            row, column = self._elements.index(first), self._elements.index(second)
            distances[row, column] = distances[column, row] = distance
        highest = distances.minimum(_HIGHEST_FLOOR * bonds)
        self.floors.copy_(highest.where(distances < _CONTACT * bonds, _FLOOR_WITHOUT_CONTACT * bonds))
        self.limits.copy_(self.limits.new_tensor([limits.get(symbol, 0.0) for symbol in self._elements]))
        if earlier is None:
            return
        places = torch.tensor([self._elements.index(symbol) for symbol in earlier.elements])
        pairs = places[:, None], places[None, :]
        earlier_limits = earlier.limits.masked_fill(earlier.limits == 0, _LIMIT_IF_UNKNOWN)
        self.limits[places] = self.limits[places].maximum(earlier_limits)
        self.floors[pairs] = highest[pairs].minimum(earlier.floors)

    def applied(self, inner: Inner, graph: Graph, shares: Tensor | None, scales: Scales) -> Energies:
        """Return the inner energies blended with the wall, and add the output `core_depths`.

        The core must be the last term, since it fades out all the others.
        """
        assert shares is None
        if self.is_idle(graph):
            return inner(graph, None)
        for_training = torch.is_grad_enabled()
        vectors = graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            blend: Blend = self(replace(graph, pair_vectors=vectors))
        trust = blend.trust.detach()
        before = inner(replace(graph, pair_vectors=blend.vectors.detach()), trust)
        energies = before.of_atoms.to(trust.dtype)
        # The chain rule, through the three ways in which the blend depends on the pair vectors.
        (gradients,) = torch.autograd.grad(
            [blend.trust, blend.wall, blend.vectors],
            vectors,
            [energies, torch.ones_like(blend.wall), before.pair_gradients.to(vectors.dtype)],
            create_graph=for_training,
        )
        outputs = {**before.outputs, "core_depths": blend.depths}
        return Energies(trust * energies + blend.wall.detach(), gradients, outputs)

    def is_idle(self, graph: Graph) -> bool:
        """Return whether the core is known to change nothing in this graph.

        Asking a GPU would make the host wait, and a CUDA graph cannot branch, so there the core always runs.
        """
        if graph.pair_vectors.device.type != "cpu":
            return False
        vectors = graph.pair_vectors
        squares = vectors.square() @ vectors.new_ones(3)
        kinds = self._pair_kinds(graph)
        least_squares = (_FLOOR_START * self.floors).square().to(vectors.dtype).flatten()
        if (squares < least_squares.index_select(0, kinds)).any():
            return False
        onsets = self._onsets(graph)
        has_table = len(self._elements) <= _MOST_TABLED_ELEMENTS
        if has_table and (self.crowding.upper_bound(graph, kinds, squares) <= onsets).all():
            return True
        return not (self.crowding(graph) > onsets).any()

    def forward(self, graph: Graph) -> Blend:
        """Return the blend, which is differentiable with respect to the pair vectors."""
        vectors = graph.pair_vectors
        crowding = self.crowding(graph)
        excess = crowding / self._onsets(graph) - 1
        progress = excess.clamp(0, 1)
        wall_share = progress**3 * (10 - progress * (15 - 6 * progress))  # a smooth step from 0 to 1

        # Atoms that are not crowded still get messages from those that are, so the distances in them are bounded.
        lengths = vectors.norm(dim=1)
        floors = self._pair_floors(graph).clamp(min=1e-9)
        below = (_FLOOR_START * floors - lengths).clamp(min=0)
        softness = _FLOOR_DEPTH * floors
        pair_depths = below / softness
        stretch = 1 + (below - softness * torch.tanh(pair_depths)) / lengths

        depths = lengths.new_zeros(graph.atoms_with_ghosts)
        depths.index_add_(0, graph.pair_index.flatten(), pair_depths.detach().repeat(2))
        depths = depths[: len(graph.species)] + excess.detach().clamp(min=0)
        return Blend(1 - wall_share, wall_share * crowding, vectors * stretch[:, None], depths)

    def _pair_floors(self, graph: Graph) -> Tensor:
        return self.floors.to(graph.pair_vectors.dtype).flatten().index_select(0, self._pair_kinds(graph))

    def _pair_kinds(self, graph: Graph) -> Tensor:
        """Return each pair's place in a flat table with a row and a column for each element."""
        first, second = graph.pair_species
        return torch.add(second, first, alpha=len(self._elements))

    def _onsets(self, graph: Graph) -> Tensor:
        """Return the crowding in eV at which each atom's network energy starts to fade."""
        onsets = (_ONSET * self.limits).clamp(min=_LEAST_ONSET).masked_fill(self.limits == 0, torch.inf)
        return onsets.to(graph.pair_vectors.dtype).index_select(0, graph.species)
