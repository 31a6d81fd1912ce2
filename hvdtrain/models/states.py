"""The parts of a model that depend on a frame's total charge and spin."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hvdtrain.data.states import State
from hvdtrain.geometry.graph import Graph
from hvdtrain.models.abilities import Axis
from hvdtrain.models.terms import Energies, Inner, Scales, Term
from hvdtrain.targets import CHARGE, SPIN


class StatePlaces(nn.Module):
    """Finds the place of each atom's state in a model's list of states. Padding gets the first."""

    _states: Tensor

    def __init__(self, states: Sequence[State]) -> None:
        super().__init__()
        self.register_buffer("_states", torch.tensor(states).round().long(), persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        charges, spins = self._states.T
        is_state = (graph.inputs[CHARGE][:, None] == charges) & (graph.inputs[SPIN][:, None] == spins)
        return is_state.int().argmax(1).index_select(0, graph.batch)


class StateEmbedding(nn.Module):
    """What each state adds to the first features of a frame's atoms.

    It starts at zero, so a trained network that is given one is the same function at first.
    """

    def __init__(self, states: Sequence[State], width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.places = StatePlaces(states)
        self.rows = nn.Parameter(torch.zeros(len(states), width, dtype=dtype))

    def forward(self, graph: Graph) -> Tensor:
        return self.rows.index_select(0, self.places(graph))


class StateEnergies(Term):
    """A constant energy for each state, such as a typical ionisation energy, which a frame's atoms share evenly.

    It does not grow with the frame, so the atoms' own energies would learn it poorly.
    """

    name = "states"
    energies: Tensor  # (heads, states), in eV

    def __init__(self, states: Sequence[State], heads: int) -> None:
        super().__init__()
        self.places = StatePlaces(states)
        self.register_buffer("energies", torch.zeros(heads, len(states), dtype=torch.float64))

    def applied(self, inner: Inner, graph: Graph, shares: Tensor | None, scales: Scales) -> Energies:
        before = inner(graph, shares)
        added = self.energies[graph.atom_heads, self.places(graph)] / graph.frame_sizes
        return before._replace(of_atoms=before.of_atoms + added)

    def axes(self, axis: Axis) -> dict[str, int]:
        return {"energies": 0} if axis == "heads" else {}
