"""Energies, forces and stress around any network that gives one number per atom."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.models.architecture import HasAxes
from hvdtrain.models.repulsive_core import RepulsiveCore
from hvdtrain.models.zbl import Zbl
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.precision import default_dtype, full_float32
from hvdtrain.targets import TARGETS

# By target, in eV and Å, with a row for each atom or frame. `energies` has the atoms' own.
# Energies and stress are float64.
Prediction = dict[str, Tensor]


class OwnGradients(ABC):
    """A network that can find its energy's gradient faster than autograd can."""

    @abstractmethod
    def with_pair_gradients(self, graph: Graph, shares: Tensor | None) -> tuple[dict[str, Tensor], Tensor] | None:
        """Its outputs, and that gradient with respect to the pairs' vectors. None leaves it to autograd.

        In the gradient, each atom's energy is multiplied by its entry of `shares`.
        """


class Potential(nn.Module):
    """Scales a network's output, adds reference energies and differentiates.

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
        repulsion: Zbl | None = None,
        outputs: Sequence[str] = (),
        heads: int = 1,
        core: RepulsiveCore | None = None,
    ) -> None:
        super().__init__()
        self.network, self.repulsion, self.core = network, repulsion, core
        self.elements = list(elements)
        self.cutoff = cutoff
        self._outputs = [target for target in TARGETS if target.name in outputs]
        self.register_buffer("reference_energies", torch.zeros(heads, len(elements), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(heads, dtype=torch.float64))
        entries = torch.eye(9, dtype=torch.float64)  # of a 3 by 3 matrix, for xx yy zz yz xz xy and their transposes
        to_voigt = (entries[:, [0, 4, 8, 5, 2, 1]] + entries[:, [0, 4, 8, 7, 6, 3]]) / 2
        self.register_buffer("_to_voigt", to_voigt, persistent=False)

    def axes(self, kind: str) -> dict[str, int] | None:
        """As in `HasAxes`, or None if the network cannot tell. The core is left out, since it is fitted anew."""
        if not isinstance(self.network, HasAxes) or not (inner := self.network.axes(kind)):
            return None
        own = {"reference_energies": 0, "scale": 0} if kind == "heads" else {"reference_energies": 1}
        if self.repulsion is not None and kind == "elements":
            own |= {f"repulsion.{name}": 0 for name in self.repulsion.state_dict()}
        return own | {f"network.{name}": axis for name, axis in inner.items()}

    def forward(
        self,
        graph: Graph,
        volumes: Tensor | None = None,
        virials: bool = False,
        features: bool = False,
        core_depths: bool = False,
    ) -> Prediction:
        """Stress is computed if `volumes` (frames,) is given. In eval mode the result is detached.

        `virials` adds each atom's share of stress times volume. A graph with ghosts gives this rank's share of
        everything, and its forces and virials have rows for the ghosts too. `features` adds what the network read
        each atom's energy from or, if it does not tell, that energy. For a model with a repulsive core,
        `core_depths` adds how far each atom is inside it, and each frame's sum of those as `core_depth`.
        """
        # Forces are a gradient, which inference mode would silently make zero. Its tensors cannot enter one.
        with torch.inference_mode(False), default_dtype(graph.pair_vectors.dtype), full_float32():
            graph = graph.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
            with torch.set_grad_enabled(self.training):
                return self._predict(graph, volumes, virials, features, core_depths)

    def _predict(
        self, graph: Graph, volumes: Tensor | None, virials: bool, features: bool, core_depths: bool
    ) -> Prediction:
        depths = None
        if self.core is None or self.training or self.core.is_idle(graph):
            outputs, learned, gradients = self._learned(graph)
        else:
            outputs, learned, gradients, depths = self._with_core(graph, self.core)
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
        if core_depths and self.core is not None:
            depths = vectors.new_zeros(len(learned)) if depths is None else depths
            prediction["core_depths"] = depths
            prediction["core_depth"] = depths.new_zeros(graph.frames).index_add_(0, graph.batch, depths)
        for target in self._outputs:  # a network gives each for its atoms, and a frame's value is their sum
            values = self._checked(outputs, target.name, (len(learned), *target.shape))
            if not target.per_atom:
                values = values.new_zeros(graph.frames, *target.shape).index_add(0, graph.batch, values)
            prediction[target.name] = values if self.training else values.detach()
        return prediction

    def _with_core(self, graph: Graph, core: RepulsiveCore) -> tuple[Mapping[str, Tensor], Tensor, Tensor, Tensor]:
        """What `_learned` gives, blended with the core, and the atoms' depths in it."""
        vectors = graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            trust, wall, seen, depths = core(replace(graph, pair_vectors=vectors))
        outputs, learned, gradients = self._learned(replace(graph, pair_vectors=seen.detach()), trust.detach())
        learned = learned.detach().to(trust.dtype)
        (gradients,) = torch.autograd.grad(
            [trust, wall, seen], vectors, [learned, torch.ones_like(wall), gradients.to(seen.dtype)]
        )
        return outputs, trust.detach() * learned + wall.detach(), gradients, depths

    def _learned(self, graph: Graph, shares: Tensor | None = None) -> tuple[Mapping[str, Tensor], Tensor, Tensor]:
        """The network's outputs, the atoms' energies in eV beyond their references, and the pairs' gradients."""
        outputs, gradients = self._differentiate(self.network, graph, shares)
        if len(self.scale) == 1:
            scale = pair_scale = self.scale[0]
        else:
            scale = self.scale.to(gradients.dtype).index_select(0, graph.atom_heads)
            pair_scale = scale[torch.minimum(*graph.pair_index), None]  # that atom is never a ghost
        learned, gradients = outputs["energy"] * scale, gradients * pair_scale
        if self.repulsion is not None:
            with torch.no_grad():  # it has no weights
                repulsion, its_gradients = self._differentiate(self.repulsion, graph, shares)
            if self.repulsion.form.scaled:
                repulsion, its_gradients = {"energy": repulsion["energy"] * scale}, its_gradients * pair_scale
            learned, gradients = learned + repulsion["energy"], gradients + its_gradients
        return outputs, learned, gradients

    def _differentiate(
        self, network: nn.Module, graph: Graph, shares: Tensor | None
    ) -> tuple[Mapping[str, Tensor], Tensor]:
        """The network's outputs, and the gradient of its energy with respect to the pairs' vectors."""
        if isinstance(network, OwnGradients) and (results := network.with_pair_gradients(graph, shares)):
            return results
        for_training, vectors = torch.is_grad_enabled(), graph.pair_vectors.detach().requires_grad_()
        with torch.enable_grad():
            outputs = network(replace(graph, pair_vectors=vectors))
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
