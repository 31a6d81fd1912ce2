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
        self.register_buffer("_to_voigt", _voigt_projection(), persistent=False)

    @property
    def abilities(self) -> Abilities:
        return abilities_of(self.network)

    def term(self, term_class: type[T]) -> T | None:
        """Return its term of that class, if it has one."""
        for term in self.terms:
            if isinstance(term, term_class):
                return term
        return None

    def axes(self, axis: Axis) -> dict[str, int] | None:
        """Return the names of the tensors that have an entry for each element or head, with that dimension.

        The result is None if the network does not tell. The core's tensors are left out, since it is fitted anew.
        """
        of_network = self.abilities.axes(axis)
        if not of_network:
            return None
        axes = {"reference_energies": 0, "scale": 0} if axis == "heads" else {"reference_energies": 1}
        for term in self.terms:
            axes |= {f"{term.name}.{name}": dimension for name, dimension in term.axes(axis).items()}
        return axes | {f"network.{name}": dimension for name, dimension in of_network.items()}

    def forward(
        self,
        graph: Graph,
        volumes: Tensor | None = None,
        virials: bool = False,
        features: bool = False,
        core_depths: bool = False,
        training_frames: bool = False,
    ) -> Prediction:
        """Return the energies and forces of a graph, and its stress if `volumes` (frames,) is given.

        In eval mode the result is detached.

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
                prediction = self._energies_and_forces(graph, energies)
                if volumes is not None:
                    prediction["stress"] = self._stress(graph, energies.pair_gradients, volumes)
                if virials:
                    prediction["virials"] = self._virials(graph, energies.pair_gradients)
                if features:
                    prediction["features"] = _features(energies.outputs)
                if core_depths and self.term(RepulsiveCore) is not None:
                    prediction |= _core_depths(graph, energies.outputs)
                return prediction | self._other_targets(graph, energies.outputs)

    def _energies_and_forces(self, graph: Graph, energies: Energies) -> Prediction:
        if len(self.scale) == 1:
            references = self.reference_energies[0].index_select(0, graph.species)
        else:
            references = self.reference_energies[graph.atom_heads, graph.species]
        atom_energies = references + energies.of_atoms
        frame_energies = _sums(atom_energies, graph.batch, graph.frames)
        first, second = graph.pair_index
        forces = _sums(energies.pair_gradients, first, graph.atoms_with_ghosts)
        forces.index_add_(0, second, -energies.pair_gradients)  # with alpha=-1, it is six times slower on a CPU
        return {"energies": atom_energies, "energy": frame_energies, "forces": forces}

    def _stress(self, graph: Graph, pair_gradients: Tensor, volumes: Tensor) -> Tensor:
        """Return each frame's stress in Voigt order, as (frames, 6)."""
        if graph.frames == 1:
            strain_gradients = (pair_gradients.double().T @ graph.pair_vectors.detach().double()).view(1, 9)
        else:
            pair_frames = graph.batch.index_select(0, graph.pair_index[0])
            strain_gradients = _sums(_pair_virials(graph, pair_gradients), pair_frames, graph.frames)
        return strain_gradients @ self._to_voigt / volumes[:, None]

    def _virials(self, graph: Graph, pair_gradients: Tensor) -> Tensor:
        """Return each atom's share of stress times volume, as (atoms, 6). Each atom of a pair gets half."""
        first, second = graph.pair_index
        halves = _pair_virials(graph, pair_gradients) @ (self._to_voigt / 2)
        return _sums(halves, first, graph.atoms_with_ghosts).index_add_(0, second, halves)

    def _other_targets(self, graph: Graph, outputs: Mapping[str, Tensor]) -> Prediction:
        """Return the targets that the network reads out for each atom. A frame's value is the sum over its atoms."""
        prediction = {}
        for target in self._outputs:
            values = self._checked(outputs, target.name, (len(graph.species), *target.shape))
            if not target.per_atom:
                values = _sums(values, graph.batch, graph.frames)
            prediction[target.name] = values if self.training else values.detach()
        return prediction

    def _energies(self, graph: Graph, training_frames: bool) -> Energies:
        """Return the network's energies, with each term applied in turn."""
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
        result = self.abilities.with_pair_gradients(graph, shares)
        outputs, gradients = self._by_autograd(graph, shares) if result is None else result
        return Energies(outputs["energy"] * scales.of_atoms, gradients * scales.of_pairs, outputs)

    def _by_autograd(self, graph: Graph, shares: Tensor | None) -> tuple[Mapping[str, Tensor], Tensor]:
        """Return the network's outputs, and the gradient of its energy with respect to the pairs' vectors."""
        for_training = torch.is_grad_enabled()
        vectors = graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            outputs = self.network(replace(graph, pair_vectors=vectors))
            if not isinstance(outputs, Mapping):
                outputs = {"energy": outputs}
            energies = self._checked(outputs, "energy", graph.species.shape)
            total = (energies if shares is None else energies * shares).sum()
            if not total.requires_grad:  # a network that ignores the geometry, with nothing left to train
                return outputs, torch.zeros_like(vectors)
            (gradients,) = torch.autograd.grad(total, vectors, create_graph=for_training, materialize_grads=True)
            return outputs, gradients

    def _checked(self, outputs: Mapping[str, object], name: str, shape: tuple[int, ...]) -> Tensor:
        """Return one of the network's outputs, or refuse it if it is missing or has another shape."""
        output = outputs.get(name)
        network = type(self.network).__name__
        if isinstance(output, Tensor) and output.shape == shape:
            return output
        if name not in outputs:
            raise InputError(f"{network} does not predict {name}. Set loss.{name}: 0, or choose a model that does.")
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{network}.forward returned {got} for {shape[0]} atoms. It must return one {name} per atom: a tensor of "
            f"shape {tuple(shape)}."
        )


def _voigt_projection() -> Tensor:
    """Return the (9, 6) matrix that takes a flat 3 by 3 matrix to xx, yy, zz, yz, xz and xy of its symmetric part."""
    entries = torch.eye(9, dtype=torch.float64)
    return (entries[:, [0, 4, 8, 5, 2, 1]] + entries[:, [0, 4, 8, 7, 6, 3]]) / 2


def _pair_virials(graph: Graph, pair_gradients: Tensor) -> Tensor:
    """Return the outer product of each pair's gradient and vector, as (pairs, 9) in float64."""
    vectors = graph.pair_vectors.detach()
    return (pair_gradients[:, :, None] * vectors[:, None, :]).flatten(1).double()


def _features(outputs: Mapping[str, Tensor]) -> Tensor:
    if "features" in outputs:
        return outputs["features"].detach()
    return outputs["energy"][:, None].detach()


def _core_depths(graph: Graph, outputs: Mapping[str, Tensor]) -> Prediction:
    """Return how far each atom is inside the repulsive core, and each frame's sum of those depths."""
    depths = outputs.get("core_depths")
    if depths is None:  # the core was idle
        depths = graph.pair_vectors.new_zeros(len(graph.species))
    return {"core_depths": depths, "core_depth": _sums(depths, graph.batch, graph.frames)}


def _sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return the sum of the rows in each of `count` groups."""
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, groups, rows)
