"""The screened nuclear repulsion of Ziegler, Biersack and Littmark, which keeps atoms apart."""

from collections.abc import Sequence

import torch
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor, nn

from hvdtrain.graph import Graph
from hvdtrain.kernels.reference import envelope

_COULOMB = 14.399645  # eV Å
_SCREENING_LENGTH = 0.46850  # Å
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))


class Zbl(nn.Module):
    """It fades to zero at the sum of the covalent radii, so bonds are left to the network."""

    charges: Tensor
    radii: Tensor

    def __init__(self, elements: Sequence[str], cutoff: float) -> None:
        super().__init__()
        numbers = [atomic_numbers[symbol] for symbol in elements]
        self.cutoff = cutoff
        self.register_buffer("charges", torch.tensor(numbers, dtype=torch.float64))
        self.register_buffer("radii", torch.tensor(covalent_radii[numbers], dtype=torch.float64))

    def forward(self, graph: Graph) -> Tensor:
        """Energies in eV. Each atom of a pair gets half."""
        species, distance = graph.species[graph.pair_index], graph.pair_vectors.norm(dim=1)
        charges, radii = (table.to(distance.dtype)[species] for table in (self.charges, self.radii))
        reduced = distance * charges.pow(0.23).sum(0) / _SCREENING_LENGTH
        screening = sum(weight * torch.exp(-rate * reduced) for weight, rate in _SCREENING)
        reach = distance / radii.sum(0).clamp(max=self.cutoff)
        half = _COULOMB / 2 * charges.prod(0) / distance * screening * envelope(reach) * (reach < 1)
        return half.new_zeros(len(graph.species)).index_add(0, graph.pair_index.flatten(), half.repeat(2))
