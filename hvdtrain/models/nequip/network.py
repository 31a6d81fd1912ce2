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
from hvdtrain.models.radial import Basis, DecayingBasis, uniform_parameter

_FIRST_SPREAD_OF_ELEMENTS = 0.2
_SHARE_OF_ELEMENT = 0.3  # in its embedding, beside the common one; part of the model format


class NequIP(MessagePassing):
    """The NequIP network, which gives one number per atom.

    With the default options, that is zero for an atom without neighbours. `outputs` names scalars to read out beside
    the energy, and any further keywords are those of `Options`.

    With `elements_alike`, all elements start out nearly the same and move apart slowly. What the frames teach about one
    then carries over to the others, and to mixtures that training lacks.
    """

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
        products: int = 1,
        first_l_max: int | None = None,
        radial_decay: bool = False,
        bond_length: float = 1.0,
        elements_alike: bool = False,
        average_neighbours: float,
        dtype: torch.dtype,
        outputs: Sequence[str] = (),
        heads: int = 1,
        for_loading: bool = False,
        **option_values: Any,
    ) -> None:
        options = Options(**option_values)
        widths = [features] * (l_max + 1) if isinstance(features, int) else features
        if products > 1:
            first_l_max = l_max + 2 if first_l_max is None else first_l_max
            layout = Layout.plan_with_products(layers, widths, radial_knots, products, first_l_max)
        else:
            layout = _plain_layout(layers, widths, parity, radial_knots, options)
        basis = Basis(
            elements, cutoff, radial_basis, dtype, options.frequencies, options.envelope_order, options.xplor_start
        )
        if radial_decay:
            basis = DecayingBasis(elements, cutoff, radial_basis, dtype, options.envelope_order, bond_length)
        super().__init__(cutoff, layout, basis, radial_hidden, average_neighbours**0.5, dtype, for_loading)
        self.solid_harmonics = options.solid_harmonics
        embedding_width = options.embedding_width or widths[0]
        self.embedding = nn.Parameter(torch.randn(len(elements), embedding_width, dtype=dtype))
        self.common_embedding: nn.Parameter | None = None
        if elements_alike:
            self.common_embedding = nn.Parameter(torch.randn(embedding_width, dtype=dtype))
            self.embedding.data *= _FIRST_SPREAD_OF_ELEMENTS
        self._separate = options.self_connection == "separate"
        stacked = len(elements) if self._separate else self_connections or embedding_width
        radial_sizes = [radial_basis, *radial_hidden]
        self.layers = nn.ModuleList(
            Layer(layer, radial_sizes, stacked, len(elements), elements_alike, heads, dtype) for layer in layout.layers
        )
        read_width = sum(layer.read_width for layer in layout.layers)
        self.readout = _readout(read_width, heads, dtype)
        self.other_readouts = nn.ParameterDict({name: _readout(read_width, heads, dtype) for name in outputs})
        scales = torch.ones(heads, len(elements), dtype=dtype) if options.element_scales else None
        self.register_buffer("element_scales", scales)
        self.mixture: nn.Parameter | None = None
        if self_connections and not self._separate:
            self._add_mixture(embedding_width, self_connections, dtype)

    def _add_mixture(self, embedding_width: int, self_connections: int, dtype: torch.dtype) -> None:
        """Add the matrix that turns an element's embedding into its shares of the self-connections' stacks."""
        stacks = [stack for name, stack in self.layers.named_parameters() if "self_connection" in name]
        if not stacks:
            return
        # An optimizer moves each stored matrix by the same amount, so a sum of few would learn more slowly than a sum
        # of many. Smaller matrices with larger shares give the same function, and make up for that.
        gain = max(1.0, embedding_width / self_connections) ** 0.5
        self.mixture = nn.Parameter(gain * torch.randn(embedding_width, self_connections, dtype=dtype))
        for stack in stacks:
            stack.data /= gain

    def axes(self, axis: Axis) -> dict[str, int]:
        names = [name for name, _ in self.named_parameters()]
        if axis == "elements":
            axes = {name: 0 for name in names if name == "embedding" or name.endswith("by_element")}
            if self._separate:
                axes |= {name: 0 for name in names if "self_connection" in name}
        else:
            axes = {name: 1 for name in names if "readout" in name}
            axes |= {name: 0 for name in names if "bias" in name}
        if self.element_scales is not None:
            axes["element_scales"] = 1 if axis == "elements" else 0
        return axes

    def weights_for(self, graph: Graph) -> GraphWeights:
        embeddings = self.embedding.index_select(0, graph.present_species)
        if self.common_embedding is not None:
            embeddings = torch.add(self.common_embedding, embeddings, alpha=_SHARE_OF_ELEMENT)
        layers: list[Layer] = list(self.layers)  # type: ignore[arg-type]
        if self._separate:
            tables = [layer.separate_tables(graph.present_species) for layer in layers]
        else:
            tables = self._mixed_tables(layers, embeddings)
        readouts = {
            name: by_head(matrix.T * matrix.shape[0] ** -0.5, graph)
            for name, matrix in {"energy": self.readout, **self.other_readouts}.items()
        }
        if self.element_scales is not None:
            readouts["energy"] = readouts["energy"] * self.element_scales[graph.atom_heads, graph.species, None]
        return GraphWeights(
            embeddings.index_select(0, graph.present_index),
            [list(layer.radial) for layer in layers],
            [layer.weights_for(graph) | table for layer, table in zip(layers, tables, strict=True)],
            readouts,
        )

    def _mixed_tables(self, layers: list[Layer], embeddings: Tensor) -> list[dict[str, Tensor]]:
        """Return each layer's self-connection for the species with these embeddings.

        The embedding depends on the species alone, so it goes into the self-connection and not into each atom.
        """
        scale = embeddings.shape[1] ** -0.5
        if self.mixture is None:
            return self_connection_tables(layers, embeddings, scale)
        return self_connection_tables(layers, embeddings @ self.mixture, scale * self.mixture.shape[1] ** -0.5)


def _plain_layout(layers: int, widths: Sequence[int], parity: bool, knots: int | None, options: Options) -> Layout:
    return Layout.plan(
        layers,
        widths,
        parity,
        knots,
        paths=options.paths,
        embedding_width=options.embedding_width,
        self_connection=options.self_connection,
        first_self_connection=options.first_self_connection,
        norm=options.norm,
        gain=options.gate_gain,
        biases=options.head_biases,
    )


def _readout(width: int, heads: int, dtype: torch.dtype) -> nn.Parameter:
    """Return a new (width, heads) readout.

    Heads start alike, since levels of theory differ less than random readouts do.
    """
    return nn.Parameter(uniform_parameter(width, 1, dtype=dtype).detach().repeat(1, heads))
