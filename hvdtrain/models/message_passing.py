"""What the networks on our kernels share: their radial part, and the choice between fused kernels and plain torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.data.states import State
from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels import passes, reference
from hvdtrain.kernels.choosing import Mode, select_kernels
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.inputs import Neighbours
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.models import radial
from hvdtrain.models.abilities import Abilities
from hvdtrain.models.states import StateEmbedding


class Coefficients(nn.Module):
    """A network's Clebsch–Gordan tensors. Their signs are a convention, so they are saved with the weights."""

    def __init__(self, degrees: Sequence[Degrees], for_loading: bool) -> None:
        super().__init__()
        self._names = {triple: "_".join(map(str, triple)) for triple in degrees}
        for triple, name in self._names.items():
            values = np.zeros([2 * degree + 1 for degree in triple]) if for_loading else clebsch_gordan(triple)
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))

    def by_degrees(self) -> dict[Degrees, Tensor]:
        return {triple: getattr(self, name) for triple, name in self._names.items()}


class GraphWeights(NamedTuple):
    """A network's weights as the kernels take them for one graph."""

    embedded: Tensor  # (atoms, channels)
    radial: radial.Matrices
    layers: list[dict[str, Tensor]]  # without `table`; `density` is a column of weights for the basis
    readouts: dict[str, Tensor]  # by output: a vector, or a row for each atom


class MessagePassing(nn.Module, Abilities, ABC):
    """The base of NequIP and MACE. A subclass holds the parameters, and this class runs the layers with them.

    Weights are stored with about unit variance and scaled on use, so one learning rate suits them all.
    """

    _basis_at_knots: Tensor
    _last_scale_at_knots: Tensor
    can_split = True
    solid_harmonics = False  # whether the harmonics are those of a pair's vector in Å, and not of its direction

    def __init__(
        self,
        cutoff: float,
        layout: Layout,
        basis: radial.Basis,
        radial_hidden: Sequence[int],
        divisor: float,
        dtype: torch.dtype,
        for_loading: bool,
    ) -> None:
        """Messages are divided by `divisor`. With `for_loading`, the coefficients are left for stored ones."""
        super().__init__()
        self.cutoff = cutoff
        self.layout = layout
        self.basis = basis
        self.coefficients = Coefficients(layout.degrees, for_loading)
        self.radial_scales = radial.scales([basis.count, *radial_hidden], divisor)
        if layout.knots:
            self._prepare_spline(layout.knots, dtype)
        self.state_embedding: StateEmbedding | None = None
        self._kernels: FusedKernels | None = None
        self._frozen_tables: list[Tensor] | None = None  # empty until the first call
        self._mode: Mode = "torch"
        self.register_load_state_dict_post_hook(_follow_loaded_coefficients)

    def _prepare_spline(self, knots: int, dtype: torch.dtype) -> None:
        """Keep the basis at the knots, and the scale of the last radial matrix there."""
        last_scale = self.radial_scales[-1] * self.basis.factors_at_knots(knots)
        first_scale = self.radial_scales[0] if len(self.radial_scales) > 1 else last_scale
        self.register_buffer("_basis_at_knots", (self.basis.at_knots(knots) * first_scale).to(dtype), persistent=False)
        self.register_buffer("_last_scale_at_knots", last_scale.to(dtype), persistent=False)

    @abstractmethod
    def weights_for(self, graph: Graph) -> GraphWeights:
        """Return the weights for a graph's atoms, species and heads."""

    def forward(self, graph: Graph) -> dict[str, Tensor]:
        """Return each atom's outputs and its `features`, in plain torch."""
        weights = self._weights_in_state(graph)
        neighbours = self._neighbours(graph)
        lengths = neighbours.vectors.norm(dim=1)
        basis = self.basis(lengths[:, None], graph) if self._needs_basis(weights) else None
        tables = self._tables(weights, basis, fused=False)
        if self.layout.knots:
            tables = (reference.read_table(self.layout, table, lengths) for table in tables)
        layers = self._layer_weights(weights, tables, lengths, basis, with_slopes=False)
        scalars = reference.propagate(self.layout, self.coefficients.by_degrees(), weights.embedded, neighbours, layers)
        return _read_out(scalars, weights)

    def with_pair_gradients(self, graph: Graph, shares: Tensor | None) -> tuple[dict[str, Tensor], Tensor] | None:
        """Return the outputs and the energy's gradient for the pairs' vectors, or None without fused kernels."""
        if self._kernels is None:
            return None
        weights = self._weights_in_state(graph)
        neighbours = self._neighbours(graph)
        lengths = basis = None
        if self._needs_basis(weights):
            lengths = neighbours.vectors.norm(dim=1)
            basis = self.basis.with_slopes(lengths, graph)
        tables = self._tables(weights, basis, fused=True)
        layers = list(self._layer_weights(weights, tables, lengths, basis, with_slopes=True))
        readout = weights.readouts["energy"] / self.cutoff  # the kernels' vectors are in units of the cutoff
        if shares is not None:
            readout = readout * shares[:, None]
        scalars, gradients = passes.propagate(self._kernels, weights.embedded, neighbours, layers, readout)
        return _read_out(scalars, weights), gradients

    @property
    def is_fused(self) -> bool:
        return self._kernels is not None

    def use_kernels(self, mode: Mode) -> str:
        """Choose kernels for the present device, dtype and coefficients, and describe them."""
        coefficients = self.coefficients.by_degrees()
        training = any(parameter.requires_grad for parameter in self.parameters())
        self._kernels, description = select_kernels(mode, self.layout, coefficients, next(self.parameters()), training)
        self._mode = mode
        return description

    def freeze(self) -> None:
        self._frozen_tables = []

    def embed_states(self, states: Sequence[State]) -> None:
        width = self.layout.layers[0].source_widths[0]
        self.state_embedding = StateEmbedding(states, width, next(self.parameters()).dtype)

    def _weights_in_state(self, graph: Graph) -> GraphWeights:
        weights = self.weights_for(graph)
        if self.state_embedding is None:
            return weights
        return weights._replace(embedded=weights.embedded + self.state_embedding(graph))

    def _neighbours(self, graph: Graph) -> Neighbours:
        exchange = graph.ghosts.exchange if graph.ghosts else None
        return Neighbours(graph.pair_vectors / self.cutoff, graph.pair_index, graph.present_index, exchange)

    def _needs_basis(self, weights: GraphWeights) -> bool:
        """Return whether the basis must be evaluated for every pair."""
        return not self.layout.knots or any("density" in layer_weights for layer_weights in weights.layers)

    def _tables(self, weights: GraphWeights, basis: Tensor | None, fused: bool) -> Iterator[Tensor]:
        """Return each layer's radial table in turn: a spline's, or else the pairs', with slopes if `fused`."""
        if self.layout.knots:
            return self._spline_tables(weights)
        assert basis is not None
        scaled_basis = basis * self.radial_scales[0]
        if fused and self._kernels:
            return radial.values_and_slopes(self._kernels, scaled_basis, weights.radial, self.radial_scales)
        return radial.evaluate(scaled_basis, weights.radial, self.radial_scales)

    def _spline_tables(self, weights: GraphWeights) -> Iterator[Tensor]:
        scales: list[float | Tensor] = [*self.radial_scales[:-1], self._last_scale_at_knots]
        if self._frozen_tables is None:
            return radial.evaluate(self._basis_at_knots, weights.radial, scales)
        if not self._frozen_tables:
            self._frozen_tables = list(radial.evaluate(self._basis_at_knots, weights.radial, scales))
        return iter(self._frozen_tables)

    def _layer_weights(
        self,
        weights: GraphWeights,
        tables: Iterator[Tensor],
        lengths: Tensor | None,
        basis: Tensor | None,
        with_slopes: bool,
    ) -> Iterator[dict[str, Tensor]]:
        """Yield each layer's weights in full, with those that depend on the pairs' lengths."""
        for layer, layer_weights, table in zip(self.layout.layers, weights.layers, tables, strict=True):
            if lengths is not None and self.solid_harmonics:
                table = radial.times_length_powers(table, layer, lengths, self.cutoff, with_slopes)
            by_length = {"table": table}
            if basis is not None and "density" in layer_weights:
                by_length["density"] = radial.density_shares(basis, layer_weights["density"], with_slopes)
            yield layer_weights | by_length


def by_head(rows: Tensor, graph: Graph) -> Tensor:
    """Return the row of each atom's head or, if the model has one head, that single row."""
    return rows.squeeze(0) if len(rows) == 1 else rows.index_select(0, graph.atom_heads)


def _read_out(scalars: Tensor, weights: GraphWeights) -> dict[str, Tensor]:
    """Return each output for each atom, and the scalars themselves as `features`."""
    outputs = {}
    for name, readout in weights.readouts.items():
        outputs[name] = scalars @ readout if readout.dim() == 1 else (scalars * readout).sum(1)
    return outputs | {"features": scalars}


def _follow_loaded_coefficients(network: MessagePassing, _: object) -> None:
    """Choose kernels again if other coefficients were loaded, since the fused kernels have them compiled in."""
    kernels = network._kernels
    if kernels is not None and not kernels.has_coefficients(network.coefficients.by_degrees()):
        network.use_kernels(network._mode)
