"""The network: an embedding, layers that end in a symmetric contraction, and a readout of every layer."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.couplings import independent_couplings
from hvdtrain.kernels.layout import SCALAR, Contraction, Coupling, Irrep, LayerLayout, Layout, allowed_paths
from hvdtrain.models.abilities import Axis
from hvdtrain.models.mace.options import Options
from hvdtrain.models.message_passing import GraphWeights, MessagePassing, by_head
from hvdtrain.models.radial import Basis

_BY_ELEMENT = {"embedding", "select", "self_connection", "product"}
_BY_HEAD = {"readout", "hidden"}


class Mace(MessagePassing):
    """The MACE network, which gives one number per atom. Any further keywords are those of `Options`."""

    def __init__(
        self,
        elements: list[str],
        cutoff: float,
        *,
        layers: int,
        l_max: int,
        features: int,
        radial_hidden: list[int],
        radial_basis: int,
        radial_knots: int | None,
        average_neighbours: float,
        dtype: torch.dtype,
        heads: int = 1,
        for_loading: bool = False,
        **option_values: Any,
    ) -> None:
        options = Options(**option_values)
        layout = _plan(layers, l_max, features, radial_knots, heads, options)
        basis = Basis(
            elements, cutoff, radial_basis, dtype, options.frequencies, options.envelope_order, None, options.agnesi
        )
        divisor = 1.0 if options.density else average_neighbours  # a density takes the place of the average
        super().__init__(cutoff, layout, basis, radial_hidden, divisor, dtype, for_loading)
        self.options = options
        self.l_max = l_max
        self.heads = heads
        self.radial_sizes = [radial_basis, *radial_hidden]
        self.shapes = self._shapes(len(elements), features)
        """The shapes of the tensors that `tensors` gives."""
        self._add_parameters(dtype)

    def tensors(self) -> Mapping[str, Tensor]:
        """Return all weights by name, in the shapes of `shapes`."""
        return dict(self.named_parameters())

    def axes(self, axis: Axis) -> dict[str, int]:
        roles = _BY_ELEMENT if axis == "elements" else _BY_HEAD
        axes = {name: 0 for name in self.shapes if not roles.isdisjoint(name.split("."))}
        if axis == "elements" and self.options.agnesi:
            axes["basis.radii"] = 0
        return axes

    def weights_for(self, graph: Graph) -> GraphWeights:
        tensors = self.tensors()
        radial, layers, readouts = [], [], []
        for number, layout in enumerate(self.layout.layers):
            weights = tensors_under(tensors, f"layers.{number}.")
            radial.append([weights.pop(f"radial.{level}") for level in range(len(self.radial_sizes))])
            readout = weights.pop("readout")
            readout = readout * readout.shape[1] ** -0.5
            if "hidden" in weights:  # each head has its own block of the hidden layer
                weights[f"hidden.{SCALAR}"] = weights.pop("hidden").transpose(0, 1).flatten(1)
                if self.heads > 1:
                    readout = torch.block_diag(*readout)
            readouts.append(readout)
            layers.append(self._for_species(weights, layout, graph))
        embedded = tensors["embedding"].index_select(0, graph.species)
        return GraphWeights(embedded, radial, layers, {"energy": by_head(torch.cat(readouts, dim=1), graph)})

    def _for_species(self, weights: dict[str, Tensor], layout: LayerLayout, graph: Graph) -> dict[str, Tensor]:
        """Return a layer's weights with their normalisation, and with the entries of the graph's species alone."""
        selected = dict(weights)
        for name, stack in weights.items():
            if name.startswith(("select", "self_connection")):
                selected[name] = stack.index_select(0, graph.present_species) * layout.widths[0] ** -0.5
        products = weights["product"].index_select(0, graph.present_species) * self.product_scale(layout)
        selected["product"] = products.flatten(1).index_select(0, graph.present_index)
        if "density" in weights:
            selected["density"] = weights["density"] * self.radial_sizes[0] ** -0.5
        return selected

    def product_scale(self, layout: LayerLayout) -> float:
        """Return the factor on a layer's product weights: one over the root of the couplings per output."""
        assert layout.contraction
        return (len(layout.contraction.couplings) / len(layout.outputs)) ** -0.5

    def _shapes(self, elements: int, features: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"embedding": (elements, features)}
        for number, layout in enumerate(self.layout.layers):
            layer = layout.weight_shapes(species=elements, atoms=elements)
            for level, shape in enumerate(pairwise([*self.radial_sizes, layout.radial_width])):
                layer[f"radial.{level}"] = shape
            layer["product"] = (elements, layer["product"][1] // features, features)
            if "density" in layer:
                layer["density"] = (self.radial_sizes[0], 1)
            readout_width = features
            if f"hidden.{SCALAR}" in layer:
                del layer[f"hidden.{SCALAR}"]
                readout_width = self.options.readout_hidden
                layer["hidden"] = (self.heads, features, readout_width)
            layer["readout"] = (self.heads, readout_width)
            shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        return shapes

    def _add_parameters(self, dtype: torch.dtype) -> None:
        head_axes = self.axes("heads")
        for name, shape in self.shapes.items():
            if name in head_axes:  # heads start alike, since levels of theory differ less than random readouts do
                values = torch.randn(shape[1:], dtype=dtype).expand(shape).clone()
            else:
                values = torch.randn(shape, dtype=dtype)
            add_tensor(self, name, nn.Parameter(values))


def add_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Register a tensor under a dotted name, as a parameter if it is one and otherwise as a buffer."""
    *path, last = name.split(".")
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = module.get_submodule(part)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(last, tensor)
    else:
        module.register_buffer(last, tensor)


def tensors_under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with a prefix, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _plan(layers: int, l_max: int, features: int, knots: int | None, heads: int, options: Options) -> Layout:
    """Return the layout of a MACE: each layer's paths, and the couplings of its contraction."""
    targets = [Irrep.of_harmonics(degree) for degree in range(options.max_ell + 1)]
    # No path leads on from a higher degree.
    hidden = [Irrep.of_harmonics(degree) for degree in range(min(l_max, 2 * options.max_ell) + 1)]
    widths = (features,) * (max(l_max, options.max_ell) + 1)
    layouts = []
    for number in range(layers):
        is_first = number == 0
        is_last = number == layers - 1
        has_self_connection = options.first_self_connection or not is_first
        sources = [SCALAR] if is_first else hidden
        outputs = [SCALAR] if is_last else hidden
        couplings: list[Coupling] = []
        for irrep in outputs:
            couplings += independent_couplings(options.max_ell, options.correlation, irrep.degree)
        contraction = Contraction(
            tuple(outputs),
            tuple(couplings),
            selects=not has_self_connection,
            density=options.density,
            hidden=heads * options.readout_hidden if is_last and not is_first else 0,
        )
        paths = tuple(allowed_paths(sources, options.max_ell, targets))
        self_connection: Literal["element"] | None = "element" if has_self_connection else None
        layouts.append(LayerLayout(paths, widths, widths, self_connection, True, contraction=contraction))
    return Layout(tuple(layouts), options.max_ell, knots)
