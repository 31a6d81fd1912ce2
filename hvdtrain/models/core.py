"""The repulsive core, which takes over from the network where atoms are more crowded than in any training frame.

A network is a polynomial of high order in its inputs, so out there it can fall faster than any added repulsion rises.
It is therefore faded out, and not added to. The core does nothing on the training frames, so training leaves it out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.graph import Graph
from hvdtrain.models.zbl import Zbl, ZblForm

# These are part of the model format.
_ONSET = 1.4  # times the training frames' largest crowding. The network is gone at twice that.
_LEAST_ONSET = 0.1  # eV
_FLOOR_START, _FLOOR_DEPTH = 0.9, 0.1  # of the shortest training distance


class Blend(NamedTuple):
    trust: Tensor  # (atoms,), the network's share
    wall: Tensor  # (atoms,), in eV
    vectors: Tensor  # the pairs as the network sees them


class Crowding(Zbl):
    """An atom's half of its ZBL energy with all neighbours. It grows for one close neighbour and for many near ones."""

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__(elements, cutoff, ZblForm(reach="cutoff"))


class RepulsiveCore(nn.Module):
    limits: Tensor  # (elements,), the largest crowding that the network is trusted to know; 0 for no limit
    shortest: Tensor  # of any pair in training, in Å; 0 for no limit

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__()
        self.crowding = Crowding(elements, cutoff)
        self.register_buffer("limits", torch.zeros(len(elements), dtype=torch.float64))
        self.register_buffer("shortest", torch.zeros((), dtype=torch.float64))

    def widen(self, limits: Sequence[float], shortest: float) -> None:
        """To cover more training frames."""
        self.limits.copy_(self.limits.maximum(self.limits.new_tensor(limits)))
        self.shortest.fill_(min(self.shortest.item() or shortest, shortest))

    def is_idle(self, graph: Graph) -> bool:
        """Asking a GPU would make the host wait, and a CUDA graph cannot branch, so there the core always runs."""
        if graph.pair_vectors.device.type != "cpu":
            return False
        crowding, lengths = self.crowding(graph), graph.pair_vectors.norm(dim=1)
        return not ((crowding > self._onsets(graph)).any() or (lengths < _FLOOR_START * self.shortest).any())

    def forward(self, graph: Graph) -> Blend:
        crowding, vectors = self.crowding(graph), graph.pair_vectors
        x = (crowding / self._onsets(graph) - 1).clamp(0, 1)
        share = x**3 * (10 - x * (15 - 6 * x))
        # Atoms that are not crowded still get messages from those that are, so the distances in them are bounded.
        lengths, shortest = vectors.norm(dim=1, keepdim=True), self.shortest.to(vectors.dtype).clamp(min=1e-9)
        below, depth = (_FLOOR_START * shortest - lengths).clamp(min=0), _FLOOR_DEPTH * shortest
        return Blend(1 - share, share * crowding, vectors * (1 + (below - depth * torch.tanh(below / depth)) / lengths))

    def _onsets(self, graph: Graph) -> Tensor:
        onsets = (_ONSET * self.limits).clamp(min=_LEAST_ONSET).masked_fill(self.limits == 0, torch.inf)
        return onsets.to(graph.pair_vectors.dtype).index_select(0, graph.species)
