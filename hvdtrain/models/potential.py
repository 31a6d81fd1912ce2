"""Energies, forces and stress around any network that gives one number per atom."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.errors import InputError
from hvdtrain.graph import Graph


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Other people's networks create tensors without naming a dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Prediction(NamedTuple):
    atom_energies: Tensor  # (atoms,) eV, float64
    energy: Tensor  # (frames,) eV, float64
    forces: Tensor  # (atoms, 3) eV/Å
    stress: Tensor | None  # (frames, 6) eV/Å³ with ASE's sign, as xx yy zz yz xz xy


class Potential(nn.Module):
    """Scales a network's output, adds reference energies and differentiates.

    Reference energies and sums are float64 whatever the network's dtype: float32 cannot tell totals
    near -1e6 eV apart to better than 0.06 eV.
    """

    reference_energies: Tensor
    scale: Tensor

    def __init__(
        self, network: nn.Module, elements: Sequence[str], cutoff: float, repulsion: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.network, self.repulsion = network, repulsion
        self.elements = list(elements)
        self.cutoff = cutoff
        self.register_buffer("reference_energies", torch.zeros(len(elements), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, graph: Graph, volumes: Tensor | None = None) -> Prediction:
        """Stress is computed if `volumes` (frames,) is given. In eval mode the result is detached."""
        vectors = graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad(), default_dtype(vectors.dtype):
            graph = replace(graph, pair_vectors=vectors)
            learned = self._checked(self.network(graph), graph) * self.scale
            if self.repulsion is not None:
                learned = learned + self.repulsion(graph)
            slopes = self._slopes(learned, vectors)
        if not self.training:
            learned, vectors = learned.detach(), vectors.detach()

        atom_energies = learned.double() + self.reference_energies[graph.species]
        energy = atom_energies.new_zeros(graph.frames).index_add(0, graph.batch, atom_energies)
        first, second = graph.pair_index
        forces = slopes.new_zeros(len(learned), 3).index_add(0, first, slopes)
        forces = forces.index_add(0, second, slopes, alpha=-1)
        stress = None
        if volumes is not None:
            outer = (slopes[:, :, None] * vectors.detach()[:, None, :]).flatten(1)
            strain = outer.new_zeros(graph.frames, 9).index_add(0, graph.batch[first], outer)
            xx, xy, xz, yx, yy, yz, zx, zy, zz = strain.unbind(1)
            voigt = torch.stack([xx, yy, zz, (yz + zy) / 2, (xz + zx) / 2, (xy + yx) / 2], dim=1)
            stress = voigt / volumes[:, None].to(voigt.dtype)
        return Prediction(atom_energies, energy, forces, stress)

    def _slopes(self, energies: Tensor, vectors: Tensor) -> Tensor:
        if not energies.requires_grad:  # a network that ignores the geometry, with nothing left to train
            return torch.zeros_like(vectors)
        return torch.autograd.grad(energies.sum(), vectors, create_graph=self.training, materialize_grads=True)[0]

    def _checked(self, output: object, graph: Graph) -> Tensor:
        if isinstance(output, Tensor) and output.shape == graph.species.shape:
            return output
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{type(self.network).__name__}.forward returned {got} for {len(graph.species)} atoms. It must "
            f"return one energy per atom: a tensor of shape ({len(graph.species)},)."
        )
