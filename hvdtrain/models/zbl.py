"""The screened nuclear repulsion of Ziegler, Biersack and Littmark, which keeps atoms apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor

from hvdtrain.geometry.graph import Graph
from hvdtrain.models.abilities import Axis
from hvdtrain.models.radial import polynomial_envelope
from hvdtrain.models.terms import Energies, Inner, Scales, Term


class ZblForm(NamedTuple):
    """The constants of the repulsion, which differ between packages.

    The defaults are ours, and are part of the model format.
    """

    coulomb: float = 14.399645  # eV Å
    screening_length: float = 0.46850  # Å
    exponent: float = 0.23
    screening: Sequence[Sequence[float]] = (
        (0.18175, 3.19980),
        (0.50986, 0.94229),
        (0.28022, 0.40290),
        (0.02817, 0.20162),
    )
    envelope_order: int = 6
    # Where it has faded to zero: at the sum of the covalent radii, at the cutoff, or at the nearer of the two.
    reach: Literal["radii", "cutoff", "nearer"] = "nearer"
    scaled: bool = False  # whether it is multiplied by the head's scale, as the network is


class Zbl(Term):
    """A term that adds the repulsion of each pair of nuclei.

    By default it fades to zero at the sum of the covalent radii, so bonds are left to the network.
    """

    name = "repulsion"
    charges: Tensor
    radii: Tensor

    def __init__(self, elements: Sequence[str], cutoff: float, form: ZblForm = ZblForm()) -> None:  # noqa: B008
        super().__init__()
        numbers = [atomic_numbers[symbol] for symbol in elements]
        self.cutoff = cutoff
        self.form = form
        self.register_buffer("charges", torch.tensor(numbers, dtype=torch.float64))
        self.register_buffer("radii", torch.tensor(covalent_radii[numbers], dtype=torch.float64))

    def applied(self, inner: Inner, graph: Graph, shares: Tensor | None, scales: Scales) -> Energies:
        before = inner(graph, shares)
        vectors = graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            energies = self(replace(graph, pair_vectors=vectors))
            total = energies.sum() if shares is None else (energies * shares).sum()
        (gradients,) = torch.autograd.grad(total, vectors, materialize_grads=True)
        energies = energies.detach()  # it has no weights
        if self.form.scaled:
            energies = energies * scales.of_atoms
            gradients = gradients * scales.of_pairs
        return Energies(before.of_atoms + energies, before.pair_gradients + gradients, before.outputs)

    def axes(self, axis: Axis) -> dict[str, int]:
        return {"charges": 0, "radii": 0} if axis == "elements" else {}

    def forward(self, graph: Graph) -> Tensor:
        """Return each atom's energy in eV, which is half of that of its pairs."""
        return sums_over_pairs(self.halves(graph.pair_species, graph.pair_vectors.norm(dim=1)), graph)

    def halves(self, species: Tensor, distance: Tensor) -> Tensor:
        """Return half the energy of each pair, whose species are (2, pairs)."""
        form = self.form
        tables = torch.stack([self.charges, self.charges.pow(form.exponent), self.radii]).to(distance.dtype)
        charges, powers, radii = tables.index_select(1, species.flatten()).view(3, *species.shape)
        reduced = distance * powers.sum(0) / form.screening_length
        screening = sum(weight * torch.exp(-rate * reduced) for weight, rate in form.screening)
        fade = polynomial_envelope(distance / self._reaches(radii.sum(0)), form.envelope_order)
        fade = fade * (distance < self.cutoff)  # a mask for the pairs that padding and a Verlet list add
        # On CUDA, torch compiles `prod` at run time, with a library that many installations lack.
        return form.coulomb / 2 * (charges[0] * charges[1]) / distance * screening * fade

    def _reaches(self, bond_lengths: Tensor) -> Tensor:
        """Return the distance at which each pair's repulsion has faded to zero."""
        if self.form.reach == "radii":
            return bond_lengths
        if self.form.reach == "cutoff":
            return torch.full_like(bond_lengths, self.cutoff)
        return bond_lengths.clamp(max=self.cutoff)


def sums_over_pairs(values: Tensor, graph: Graph) -> Tensor:
    """Return for each of a graph's own atoms the sum of the values of its pairs."""
    sums = values.new_zeros(graph.atoms_with_ghosts).index_add(0, graph.pair_index.flatten(), values.repeat(2))
    return sums[: len(graph.species)]
