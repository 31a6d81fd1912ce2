"""The network: an embedding, layers of message passing and a linear readout."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.graph import Graph
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.kernels.reference import ReferenceKernels
from hvdtrain.kernels.selection import Mode, select_kernels
from hvdtrain.models.nequip.layer import EdgeFeatures, Layer, uniform_parameter

# Puts the radial network's first activations in SiLU's curved range. With nequip's 2 / cutoff², the network
# starts out almost linear and learns more slowly.
BASIS_SCALE = 0.5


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


class NequIP(nn.Module):
    """Gives one number per atom, which is zero for an atom without neighbours."""

    def __init__(
        self,
        elements: list[str],
        cutoff: float,
        *,
        layers: int,
        l_max: int,
        features: int,
        parity: bool,
        radial_hidden: list[int],
        radial_basis: int = 8,
        average_neighbours: float,
        dtype: torch.dtype,
        outputs: Sequence[str] = (),
        blank: bool = False,
    ) -> None:
        """`outputs` are scalars to read out beside the energy. A `blank` network waits for stored coefficients."""
        super().__init__()
        self.cutoff = cutoff
        self.layout = Layout.plan(layers, l_max, parity, features, radial_basis)
        self.coefficients = Coefficients(self.layout.degrees, blank)
        self.embedding = nn.Parameter(torch.randn(len(elements), features, dtype=dtype))
        radial_sizes = [radial_basis, *radial_hidden]
        # Without a self-connection in the first layer, a lone atom has exactly its reference energy.
        self.layers = nn.ModuleList(
            Layer(layout, features, radial_sizes, average_neighbours, self_connection=n > 0, dtype=dtype)
            for n, layout in enumerate(self.layout.layers)
        )
        self.readout = uniform_parameter(features, 1, dtype=dtype)
        self.other_readouts = nn.ParameterDict({name: uniform_parameter(features, 1, dtype=dtype) for name in outputs})
        self._kernels = ReferenceKernels(self.layout)
        self._mode: Mode = "torch"
        self.register_load_state_dict_post_hook(_follow_loaded_coefficients)

    def forward(self, graph: Graph) -> Tensor | dict[str, Tensor]:
        channels = self.layout.channels
        basis, harmonics = self._kernels.expand(graph.pair_vectors / self.cutoff)
        edges = EdgeFeatures(
            graph,
            basis * BASIS_SCALE,
            harmonics,
            self.embedding.index_select(0, graph.present_species) / channels,
            self.coefficients.by_degrees(),
        )
        features = [self.embedding.index_select(0, graph.species)]
        for layer in self.layers:
            features = layer(features, edges, self._kernels)
        readouts = {"energy": self.readout, **self.other_readouts}
        outputs = {name: (features[0] @ (matrix * channels**-0.5)).squeeze(1) for name, matrix in readouts.items()}
        return outputs if self.other_readouts else outputs["energy"]

    def use_kernels(self, mode: Mode) -> str:
        """Choose kernels for the present device, dtype and coefficients, and describe them."""
        self._kernels = select_kernels(mode, self.layout, self.coefficients.by_degrees(), self.embedding)
        self._mode = mode
        return self._kernels.description


def _follow_loaded_coefficients(network: NequIP, _: object) -> None:
    """Fused kernels have the coefficients compiled in."""
    if isinstance(network._kernels, GeneratedKernels) and not network._kernels.has(network.coefficients.by_degrees()):
        network.use_kernels(network._mode)
