"""The network: an embedding, layers of message passing and a linear readout."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.graph import Graph
from hvdtrain.kernels import passes, reference
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.kernels.reference import Neighbours
from hvdtrain.kernels.selection import Mode, select_kernels
from hvdtrain.models.nequip import radial
from hvdtrain.models.nequip.layer import Layer, layer_weights, uniform_parameter
from hvdtrain.models.potential import OwnGradients


class Coefficients(nn.Module):
    """Clebsch–Gordan tensors. Their signs are a convention, so they are saved with the weights."""

    def __init__(self, degrees: Sequence[Degrees], blank: bool) -> None:
        super().__init__()
        self._names = {triple: "_".join(map(str, triple)) for triple in degrees}
        for triple, name in self._names.items():
            values = np.zeros([2 * degree + 1 for degree in triple]) if blank else clebsch_gordan(triple)
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))

    def by_degrees(self) -> dict[Degrees, Tensor]:
        return {triple: getattr(self, name) for triple, name in self._names.items()}


class NequIP(nn.Module, OwnGradients):
    """Gives one number per atom, which is zero for an atom without neighbours."""

    _knots: Tensor

    def __init__(
        self,
        elements: list[str],
        cutoff: float,
        *,
        layers: int,
        l_max: int,
        features: int | list[int],
        parity: bool,
        radial_hidden: list[int],
        radial_basis: int = 8,
        radial_knots: int | None = None,
        self_connections: int | None = None,
        average_neighbours: float,
        dtype: torch.dtype,
        outputs: Sequence[str] = (),
        blank: bool = False,
    ) -> None:
        """`outputs` are scalars to read out beside the energy. A `blank` network waits for stored coefficients."""
        super().__init__()
        widths = [features] * (l_max + 1) if isinstance(features, int) else features
        self.cutoff, self.layout = cutoff, Layout.plan(layers, widths, parity, radial_knots)
        self.coefficients = Coefficients(self.layout.degrees, blank)
        self.embedding = nn.Parameter(torch.randn(len(elements), widths[0], dtype=dtype))
        radial_sizes = [radial_basis, *radial_hidden]
        self._radial_scales = radial.scales(radial_sizes, average_neighbours)
        if radial_knots:
            basis = radial.basis_at_knots(radial_knots, radial_basis) * self._radial_scales[0]
            self.register_buffer("_knots", basis.to(dtype), persistent=False)
        self.layers = nn.ModuleList(
            Layer(layout, radial_sizes, self_connections or widths[0], dtype) for layout in self.layout.layers
        )
        self.readout = uniform_parameter(widths[0], 1, dtype=dtype)
        self.other_readouts = nn.ParameterDict({name: uniform_parameter(widths[0], 1, dtype=dtype) for name in outputs})
        self.mixture = None
        if self_connections and layers > 1:
            self.mixture = nn.Parameter(torch.randn(widths[0], self_connections, dtype=dtype))
            # An optimizer moves each stored matrix by the same amount, so a sum of few would learn more slowly than
            # a sum of many. Smaller matrices with larger shares give the same function, and make up for that.
            gain = max(1.0, widths[0] / self_connections) ** 0.5
            self.mixture.data *= gain
            for name, parameter in self.layers.named_parameters():
                parameter.data /= gain if "self_connection" in name else 1.0
        self._kernels: GeneratedKernels | None = None
        self._mode: Mode = "torch"
        self.register_load_state_dict_post_hook(_follow_loaded_coefficients)

    def forward(self, graph: Graph) -> dict[str, Tensor]:
        """In plain torch."""
        embedded, neighbours, weights = self._inputs(graph)
        lengths = neighbours.vectors.norm(dim=1)
        if self.layout.knots:
            by_pair = (reference.read_table(self.layout, table, lengths) for table in self._radial(self._knots))
        else:
            basis = radial.bessel_basis(lengths, len(self._matrices()[0][0])) * self._radial_scales[0]
            by_pair = (table for table in self._radial(basis))
        coefficients = self.coefficients.by_degrees()
        return self._read_out(reference.propagate(self.layout, coefficients, embedded, neighbours, by_pair, weights))

    def with_pair_gradients(self, graph: Graph) -> tuple[dict[str, Tensor], Tensor] | None:
        if self._kernels is None:
            return None
        embedded, neighbours, weights = self._inputs(graph)
        if self.layout.knots:
            tables = self._radial(self._knots)
        else:
            lengths = neighbours.vectors.norm(dim=1)
            tables = radial.values_and_slopes(self._kernels, lengths, self._matrices(), self._radial_scales)
        readout = self.readout.view(-1) * (len(self.readout) ** -0.5 / self.cutoff)
        weights = [own | {"table": table} for own, table in zip(weights, tables, strict=True)]
        scalars, gradients = passes.propagate(self._kernels, embedded, neighbours, weights, readout)
        return self._read_out(scalars), gradients

    @property
    def is_fused(self) -> bool:
        return self._kernels is not None

    def use_kernels(self, mode: Mode) -> str:
        """Choose kernels for the present device, dtype and coefficients, and describe them."""
        coefficients, training = self.coefficients.by_degrees(), any(p.requires_grad for p in self.parameters())
        self._kernels, description = select_kernels(mode, self.layout, coefficients, self.embedding, training)
        self._mode = mode
        return description

    def _inputs(self, graph: Graph) -> tuple[Tensor, Neighbours, list[dict[str, Tensor]]]:
        # The embedding depends on the species alone, so it goes into the self-connection and not into each atom.
        present = mixtures = self.embedding.index_select(0, graph.present_species)
        scale = present.shape[1] ** -0.5
        if self.mixture is not None:
            mixtures, scale = present @ self.mixture, scale * self.mixture.shape[1] ** -0.5
        neighbours = Neighbours(graph.pair_vectors / self.cutoff, graph.pair_index, graph.present_index)
        weights = layer_weights(list(self.layers), mixtures, scale)  # type: ignore[arg-type]
        return present.index_select(0, graph.present_index), neighbours, weights

    def _matrices(self) -> radial.Matrices:
        return [list(layer.radial) for layer in self.layers]  # type: ignore[arg-type]

    def _radial(self, basis: Tensor) -> Iterator[Tensor]:
        return radial.evaluate(basis, self._matrices(), self._radial_scales)

    def _read_out(self, scalars: Tensor) -> dict[str, Tensor]:
        readouts = {"energy": self.readout, **self.other_readouts}
        return {name: (scalars @ (matrix * len(matrix) ** -0.5)).squeeze(1) for name, matrix in readouts.items()}


def _follow_loaded_coefficients(network: NequIP, _: object) -> None:
    """Fused kernels have the coefficients compiled in."""
    if network._kernels is not None and not network._kernels.has(network.coefficients.by_degrees()):
        network.use_kernels(network._mode)
