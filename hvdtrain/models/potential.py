"""Energies, forces and stress around any network that gives one number per atom."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.models.abilities import Abilities, Axis, abilities_of
from hvdtrain.models.repulsive_core import RepulsiveCore
from hvdtrain.models.terms import Energies, Inner, Scales, Term
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.precision import default_dtype, full_float32
from hvdtrain.targets import TARGETS

# By target, in eV and Å, with a row for each atom or frame. `energies` has the atoms' own.
# Energies and stress are float64.
Prediction = dict[str, Tensor]


T = TypeVar("T", bound=Term)


class Potential(nn.Module):
    """A network with its scale, its terms and its reference energies, which gives energies, forces and stress.

    Reference energies and sums are float64 whatever the network's dtype: float32 cannot tell totals
    near -1e6 eV apart to better than 0.06 eV, and a stress is what remains of many terms that cancel.
    """

    reference_energies: Tensor  # (heads, elements)
    scale: Tensor  # (heads,)
    _to_voigt: Tensor

    def __init__(
        self,
        network: nn.Module,
        elements: Sequence[str],
        cutoff: float,
        terms: Sequence[Term] = (),
        outputs: Sequence[str] = (),
        heads: int = 1,
    ) -> None:
        super().__init__()
        self.network = network
        self.terms = list(terms)
        for term in terms:
            self.add_module(term.name, term)
        self.elements = list(elements)
        self.cutoff = cutoff
        self._outputs = [target for target in TARGETS if target.name in outputs]
        self.register_buffer("reference_energies", torch.zeros(heads, len(elements), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(heads, dtype=torch.float64))
        entries = torch.eye(9, dtype=torch.float64)  # of a 3 by 3 matrix, for xx yy zz yz xz xy and their transposes
        to_voigt = (entries[:, [0, 4, 8, 5, 2, 1]] + entries[:, [0, 4, 8, 7, 6, 3]]) / 2
        self.register_buffer("_to_voigt", to_voigt, persistent=False)

    @property
    def abilities(self) -> Abilities:
        return abilities_of(self.network)

    def term(self, kind: type[T]) -> T | None:
        """Its term of that class, if it has one."""
        return next((term for term in self.terms if isinstance(term, kind)), None)

    def axes(self, kind: Axis) -> dict[str, int] | None:
        """As in `Abilities.axes`, or None if the network cannot tell. The core has none, since it is fitted anew."""
        of_network = self.abilities.axes(kind)
        if not of_network:
            return None
        axes = {"reference_energies": 0, "scale": 0} if kind == "heads" else {"reference_energies": 1}
        for term in self.terms:
            axes |= {f"{term.name}.{name}": axis for name, axis in term.axes(kind).items()}
        return axes | {f"network.{name}": axis for name, axis in of_network.items()}

    def forward(
        self,
        graph: Graph,
        volumes: Tensor | None = None,
        virials: bool = False,
        features: bool = False,
        core_depths: bool = False,
        training_frames: bool = False,
    ) -> Prediction:
        """Stress is computed if `volumes` (frames,) is given. In eval mode the result is detached.

        `virials` adds each atom's share of stress times volume. A graph with ghosts gives this rank's share of
        everything, and its forces and virials have rows for the ghosts too. `features` adds what the network read
        each atom's energy from or, if it does not tell, that energy. For a model with a repulsive core,
        `core_depths` adds how far each atom is inside it, and each frame's sum of those as `core_depth`.
        `training_frames` says that the model was fitted to these frames, which saves the terms that are idle there.
        """
        # Forces are a gradient, which inference mode would silently make zero. Its tensors cannot enter one.
        with torch.inference_mode(False), default_dtype(graph.pair_vectors.dtype), full_float32():
            graph = graph.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
            with torch.set_grad_enabled(self.training):
                energies = self._energies(graph, training_frames)
                return self._predict(graph, energies, volumes, virials, features, core_depths)

    def _predict(
        self, graph: Graph, energies: Energies, volumes: Tensor | None, virials: bool, features: bool, core_depths: bool
    ) -> Prediction:
        learned, gradients, outputs = energies
        vectors, (first, second) = graph.pair_vectors.detach(), graph.pair_index
        if len(self.scale) == 1:
            references = self.reference_energies[0].index_select(0, graph.species)
        else:
            references = self.reference_energies[graph.atom_heads, graph.species]
        atom_energies = references + learned
        energy = atom_energies.new_zeros(graph.frames).index_add_(0, graph.batch, atom_energies)
        forces = _sums(gradients, first, graph.atoms_with_ghosts).index_add_(0, second, gradients, alpha=-1)
        prediction = {"energies": atom_energies, "energy": energy, "forces": forces}
        if volumes is not None:
            if graph.frames == 1:
                strain = (gradients.double().T @ vectors.double()).view(1, 9)
            else:
                outer = (gradients[:, :, None] * vectors[:, None, :]).flatten(1).double()
                strain = _sums(outer, graph.batch.index_select(0, first), graph.frames)
            prediction["stress"] = strain @ self._to_voigt / volumes[:, None]
        if virials:  # each atom of a pair gets half
            halves = (gradients[:, :, None] * vectors[:, None, :]).flatten(1).double() @ (self._to_voigt / 2)
            prediction["virials"] = _sums(halves, first, graph.atoms_with_ghosts).index_add_(0, second, halves)
        if features:
            prediction["features"] = outputs.get("features", outputs["energy"][:, None]).detach()
        if core_depths and self.term(RepulsiveCore) is not None:
            depths = outputs["core_depths"] if "core_depths" in outputs else vectors.new_zeros(len(learned))
            prediction["core_depths"] = depths
            prediction["core_depth"] = depths.new_zeros(graph.frames).index_add_(0, graph.batch, depths)
        for target in self._outputs:  # a network gives each for its atoms, and a frame's value is their sum
            values = self._checked(outputs, target.name, (len(learned), *target.shape))
            if not target.per_atom:
                values = values.new_zeros(graph.frames, *target.shape).index_add(0, graph.batch, values)
            prediction[target.name] = values if self.training else values.detach()
        return prediction

    def _energies(self, graph: Graph, training_frames: bool) -> Energies:
        """Those of the network, with each term applied in turn."""
        scales = self._scales(graph)
        energies: Inner = partial(self._network_energies, scales=scales)
        for term in self.terms:
            if term.acts_on_training_frames or not training_frames:
                energies = partial(term.applied, energies, scales=scales)
        return energies(graph, None)

    def _scales(self, graph: Graph) -> Scales:
        if len(self.scale) == 1:
            scale = self.scale[0]
            return Scales(scale, scale)
        of_atoms = self.scale.to(graph.pair_vectors.dtype).index_select(0, graph.atom_heads)
        return Scales(of_atoms, of_atoms[torch.minimum(*graph.pair_index), None])  # that atom is never a ghost

    def _network_energies(self, graph: Graph, shares: Tensor | None, scales: Scales) -> Energies:
        outputs, gradients = self.abilities.with_pair_gradients(graph, shares) or self._by_autograd(graph, shares)
        return Energies(outputs["energy"] * scales.of_atoms, gradients * scales.of_pairs, outputs)

    def _by_autograd(self, graph: Graph, shares: Tensor | None) -> tuple[Mapping[str, Tensor], Tensor]:
        """The network's outputs, and the gradient of its energy with respect to the pairs' vectors."""
        for_training, vectors = torch.is_grad_enabled(), graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            outputs = self.network(replace(graph, pair_vectors=vectors))
            outputs = outputs if isinstance(outputs, Mapping) else {"energy": outputs}
            energies = self._checked(outputs, "energy", graph.species.shape)
            total = (energies if shares is None else energies * shares).sum()
            if not total.requires_grad:  # a network that ignores the geometry, with nothing left to train
                return outputs, torch.zeros_like(vectors)
            return outputs, torch.autograd.grad(total, vectors, create_graph=for_training, materialize_grads=True)[0]

    def _checked(self, outputs: Mapping[str, object], name: str, shape: tuple[int, ...]) -> Tensor:
        output, network = outputs.get(name), type(self.network).__name__
        if isinstance(output, Tensor) and output.shape == shape:
            return output
        if name not in outputs:
            raise InputError(f"{network} does not predict {name}. Set loss.{name}: 0, or choose a model that does.")
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{network}.forward returned {got} for {shape[0]} atoms. It must return one {name} per atom: a tensor of "
            f"shape {tuple(shape)}."
        )


def _sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)
