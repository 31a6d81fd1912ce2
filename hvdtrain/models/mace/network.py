"""The network: an embedding, layers that end in a symmetric contraction, and a readout of every layer."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.couplings import independent_couplings
from hvdtrain.kernels.layout import SCALAR, Contraction, Irrep, LayerLayout, Layout, allowed_paths
from hvdtrain.models.abilities import Axis
from hvdtrain.models.mace.options import Options
from hvdtrain.models.message_passing import GraphWeights, MessagePassing, by_head
from hvdtrain.models.radial import Basis

_BY_ELEMENT = ("embedding", "select", "self_connection", "product")


class Mace(MessagePassing):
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
        **options: Any,
    ) -> None:
        self.options = chosen = Options(**options)
        layout = _plan(layers, l_max, features, radial_knots, heads, chosen)
        basis = Basis(
            elements, cutoff, radial_basis, dtype, chosen.frequencies, chosen.envelope_order, None, chosen.agnesi
        )
        super().__init__(
            cutoff, layout, basis, radial_hidden, 1.0 if chosen.density else average_neighbours, dtype, for_loading
        )
        self.l_max, self.heads, self.radial_sizes = l_max, heads, [radial_basis, *radial_hidden]
        self.shapes = self._shapes(len(elements), features)
        """Of the tensors that `tensors` gives."""
        self._add_parameters(dtype)

    def tensors(self) -> Mapping[str, Tensor]:
        return dict(self.named_parameters())

    def axes(self, kind: Axis) -> dict[str, int]:
        roles = _BY_ELEMENT if kind == "elements" else ("readout", "hidden")
        radii = {"basis.radii": 0} if kind == "elements" and self.options.agnesi else {}
        return {name: 0 for name in self.shapes if any(role in name.split(".") for role in roles)} | radii

    def weights_for(self, graph: Graph) -> GraphWeights:
        tensors, radial, layers, readouts = self.tensors(), [], [], []
        for number, layout in enumerate(self.layout.layers):
            prefix = f"layers.{number}."
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            radial.append([own.pop(f"radial.{level}") for level in range(len(self.radial_sizes))])
            readout = own.pop("readout")
            readout = readout * readout.shape[1] ** -0.5
            if "hidden" in own:  # each head has its own block of the hidden layer
                own[f"hidden.{SCALAR}"] = own.pop("hidden").transpose(0, 1).flatten(1)
                readout = torch.block_diag(*readout) if self.heads > 1 else readout
            readouts.append(readout)
            for name in (name for name in own if name.startswith(("select", "self_connection"))):
                own[name] = own[name].index_select(0, graph.present_species) * layout.widths[0] ** -0.5
            present = own["product"].index_select(0, graph.present_species) * self.product_scale(layout)
            own["product"] = present.flatten(1).index_select(0, graph.present_index)
            own |= {"density": own["density"] * self.radial_sizes[0] ** -0.5} if "density" in own else {}
            layers.append(own)
        embedded = tensors["embedding"].index_select(0, graph.species)
        return GraphWeights(embedded, radial, layers, {"energy": by_head(torch.cat(readouts, dim=1), graph)})

    def product_scale(self, layout: LayerLayout) -> float:
        assert layout.contraction
        return (len(layout.contraction.couplings) / len(layout.outputs)) ** -0.5

    def _shapes(self, elements: int, features: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"embedding": (elements, features)}
        for number, layout in enumerate(self.layout.layers):
            own = layout.weight_shapes(species=elements, atoms=elements)
            own |= {f"radial.{n}": shape for n, shape in enumerate(pairwise([*self.radial_sizes, layout.radial_width]))}
            own["product"] = (elements, own["product"][1] // features, features)
            own |= {"density": (self.radial_sizes[0], 1)} if "density" in own else {}
            if own.pop(f"hidden.{SCALAR}", None):
                own["hidden"] = (self.heads, features, self.options.readout_hidden)
            own["readout"] = (self.heads, own["hidden"][2] if "hidden" in own else features)
            shapes |= {f"layers.{number}.{name}": shape for name, shape in own.items()}
        return shapes

    def _add_parameters(self, dtype: torch.dtype) -> None:
        by_head = self.axes("heads")
        for name, shape in self.shapes.items():
            # Heads start alike, since levels of theory differ less than random readouts do.
            values = (
                torch.randn(shape[1:], dtype=dtype).expand(shape)
                if name in by_head
                else torch.randn(shape, dtype=dtype)
            )
            add_tensor(self, name, nn.Parameter(values.clone()))


def add_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Under a dotted name, as a parameter if it is one and otherwise as a buffer."""
    *path, last = name.split(".")
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = module.get_submodule(part)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(last, tensor)
    else:
        module.register_buffer(last, tensor)


def _plan(layers: int, l_max: int, features: int, knots: int | None, heads: int, options: Options) -> Layout:
    targets = [Irrep.of_harmonics(degree) for degree in range(options.max_ell + 1)]
    # No path leads on from a higher degree.
    hidden = [Irrep.of_harmonics(degree) for degree in range(min(l_max, 2 * options.max_ell) + 1)]
    widths, planned = (features,) * (max(l_max, options.max_ell) + 1), []
    for number in range(layers):
        is_last, residual = number == layers - 1, number > 0 or options.first_self_connection
        outputs = [SCALAR] if is_last else hidden
        contraction = Contraction(
            tuple(outputs),
            tuple(
                own
                for irrep in outputs
                for own in independent_couplings(options.max_ell, options.correlation, irrep.degree)
            ),
            selects=not residual,
            density=options.density,
            hidden=heads * options.readout_hidden if is_last and number else 0,
        )
        paths = tuple(allowed_paths(hidden if number else [SCALAR], options.max_ell, targets))
        planned.append(
            LayerLayout(paths, widths, widths, "element" if residual else None, True, contraction=contraction)
        )
    return Layout(tuple(planned), options.max_ell, knots)
