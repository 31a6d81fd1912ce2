"""Terms: fixed physics that a potential adds to its network's energy, or blends with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.models.abilities import Axis


class Energies(NamedTuple):
    """The energies of a graph's atoms in eV beyond their references, and the gradient that gives the forces."""

    of_atoms: Tensor  # (atoms,)
    pair_gradients: Tensor  # (pairs, 3), of their sum with respect to the pair vectors
    outputs: Mapping[str, Tensor]  # all that the network gave, unscaled, and what the terms have added


class Scales(NamedTuple):
    """The scale of each atom's head and of each pair's, or one number for both if the model has one head."""

    of_atoms: Tensor
    of_pairs: Tensor


# The energies of the network and the earlier terms. In their gradient, each atom's is multiplied by its share, if any.
Inner = Callable[[Graph, Tensor | None], Energies]


class Term(nn.Module, ABC):
    """One entry of `Potential.terms`. Each is applied to the result of the network and the terms before it."""

    name: str
    """The prefix of its tensors in a model file."""
    acts_on_training_frames = True
    """Whether it changes anything on the training frames. If not, a training step leaves it out."""

    @abstractmethod
    def applied(self, inner: Inner, graph: Graph, shares: Tensor | None, scales: Scales) -> Energies:
        """Return the energies that `inner` gives for the graph, with this term applied to them.

        In the gradient, each atom's energy must be multiplied by its entry of `shares`, if those are given.
        """

    def axes(self, axis: Axis) -> dict[str, int]:
        """Return the names of its tensors that have an entry for each element or head, with that dimension."""
        return {}
