"""The network: an embedding, gated layers of message passing and a linear readout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.layout import Layout
from hvdtrain.models.abilities import Axis
from hvdtrain.models.message_passing import GraphWeights, MessagePassing, by_head
from hvdtrain.models.nequip.layer import Layer, self_connection_tables
from hvdtrain.models.nequip.options import Options
from hvdtrain.models.radial import Basis, uniform_parameter


class NequIP(MessagePassing):
    """Gives one number per atom. With the default options, that is zero for an atom without neighbours."""

    element_scales: Tensor | None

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
        heads: int = 1,
        for_loading: bool = False,
        **options: Any,
    ) -> None:
        """`outputs` are scalars to read out beside the energy. `options` are those of `Options`."""
        chosen, widths = Options(**options), [features] * (l_max + 1) if isinstance(features, int) else features
        layout = Layout.plan(
            layers,
            widths,
            parity,
            radial_knots,
            **chosen.model_dump(
                include={"paths", "embedding_width", "self_connection", "first_self_connection", "norm"}
            ),
            gain=chosen.gate_gain,
            biases=chosen.head_biases,
        )
        basis = Basis(
            elements, cutoff, radial_basis, dtype, chosen.frequencies, chosen.envelope_order, chosen.xplor_start
        )
        super().__init__(cutoff, layout, basis, radial_hidden, average_neighbours**0.5, dtype, for_loading)
        self.solid_harmonics = chosen.solid_harmonics
        embedded = chosen.embedding_width or widths[0]
        self.embedding = nn.Parameter(torch.randn(len(elements), embedded, dtype=dtype))
        self._separate = chosen.self_connection == "separate"
        stacked = len(elements) if self._separate else self_connections or embedded
        self.layers = nn.ModuleList(
            Layer(layer, [radial_basis, *radial_hidden], stacked, heads, dtype) for layer in layout.layers
        )
        self.readout = _readout(widths[0], heads, dtype)
        self.other_readouts = nn.ParameterDict({name: _readout(widths[0], heads, dtype) for name in outputs})
        scales = torch.ones(heads, len(elements), dtype=dtype) if chosen.element_scales else None
        self.register_buffer("element_scales", scales)
        stacks = [stack for name, stack in self.layers.named_parameters() if "self_connection" in name]
        self.mixture = None
        if self_connections and stacks and not self._separate:
            # An optimizer moves each stored matrix by the same amount, so a sum of few would learn more slowly than
            # a sum of many. Smaller matrices with larger shares give the same function, and make up for that.
            gain = max(1.0, embedded / self_connections) ** 0.5
            self.mixture = nn.Parameter(gain * torch.randn(embedded, self_connections, dtype=dtype))
            for stack in stacks:
                stack.data /= gain

    def axes(self, kind: Axis) -> dict[str, int]:
        scales = {} if self.element_scales is None else {"element_scales": int(kind == "elements")}
        names = [name for name, _ in self.named_parameters()]
        if kind == "elements":
            stacks = {name: 0 for name in names if self._separate and "self_connection" in name}
            return {"embedding": 0} | stacks | scales
        return {name: 1 for name in names if "readout" in name} | {name: 0 for name in names if "bias" in name} | scales

    def weights_for(self, graph: Graph) -> GraphWeights:
        present = self.embedding.index_select(0, graph.present_species)
        layers: list[Layer] = list(self.layers)  # type: ignore[arg-type]
        if self._separate:
            tables = [layer.separate_tables(graph.present_species) for layer in layers]
        else:
            tables = self._mixed_tables(layers, present)
        readouts = {
            name: by_head(matrix.T * matrix.shape[0] ** -0.5, graph)
            for name, matrix in {"energy": self.readout, **self.other_readouts}.items()
        }
        if self.element_scales is not None:
            readouts["energy"] = readouts["energy"] * self.element_scales[graph.atom_heads, graph.species, None]
        return GraphWeights(
            present.index_select(0, graph.present_index),
            [list(layer.radial) for layer in layers],
            [layer.weights_for(graph) | own for layer, own in zip(layers, tables, strict=True)],
            readouts,
        )

    def _mixed_tables(self, layers: list[Layer], embeddings: Tensor) -> list[dict[str, Tensor]]:
        """The embedding depends on the species alone, so it goes into the self-connection and not into each atom."""
        scale = embeddings.shape[1] ** -0.5
        if self.mixture is None:
            return self_connection_tables(layers, embeddings, scale)
        return self_connection_tables(layers, embeddings @ self.mixture, scale * self.mixture.shape[1] ** -0.5)


def _readout(width: int, heads: int, dtype: torch.dtype) -> nn.Parameter:
    """Heads start alike, since levels of theory differ less than random readouts do."""
    return nn.Parameter(uniform_parameter(width, 1, dtype=dtype).detach().repeat(1, heads))
