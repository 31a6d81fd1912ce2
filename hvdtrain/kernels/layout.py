"""The shape of a network as the kernels see it: each layer's irreps, paths and widths, and its list of blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from hvdtrain.kernels.blocks.base import Block, Counts, Features, Shapes
from hvdtrain.kernels.blocks.contraction import SymmetricContraction
from hvdtrain.kernels.blocks.convolution import Convolution
from hvdtrain.kernels.blocks.dilution import Dilution
from hvdtrain.kernels.blocks.gate import SILU_GAIN, TANH_GAIN, Gate
from hvdtrain.kernels.blocks.linear import Bias, Connection, Mix
from hvdtrain.kernels.couplings import independent_couplings
from hvdtrain.kernels.irreps import SCALAR, Coupling, Degrees, Irrep, Path

# Models take everything that describes a network from here.
__all__ = [
    "SCALAR",
    "SILU_GAIN",
    "TANH_GAIN",
    "Contraction",
    "Coupling",
    "Degrees",
    "Irrep",
    "LayerLayout",
    "Layout",
    "Path",
    "Products",
    "allowed_paths",
]

# The order of the weights fixes a new model's random draws and the order of an optimizer's stored state.
_BLOCKS_STORED_FIRST = ("mix_in", "mix_out", "self_connection", "skip")


class Contraction(NamedTuple):
    """The settings of a MACE layer, in which the symmetric contraction takes the gate's place."""

    outputs: tuple[Irrep, ...]
    couplings: tuple[Coupling, ...]
    selects: bool  # whether each species first mixes its messages with a matrix of its own
    density: bool  # whether messages are divided by one more than a learnt density
    hidden: int  # the width of a hidden layer before the readout, or 0


class Products(NamedTuple):
    """The settings of a gated layer that multiplies an atom's messages with each other before the gate."""

    outputs: tuple[Irrep, ...]
    couplings: tuple[Coupling, ...]
    width: int  # the channels of every factor


@dataclass(frozen=True)
class LayerLayout:
    """The shape of one layer, from which its `blocks` follow.

    Paths are sorted by target, and each has its source's channels. The radial weights have columns for each path in
    this order, and the messages of a target have columns for each of its paths.
    """

    paths: tuple[Path, ...]
    source_widths: tuple[int, ...]  # the channels of the input, by degree
    widths: tuple[int, ...]  # the channels of the output, by degree
    self_connection: Literal["element", "shared"] | None
    is_read: bool  # whether its scalars go to the readout
    gain: float = SILU_GAIN
    norm: bool = False  # an RMS norm before the gate
    biases: bool = False  # on the scalars, after each mix
    contraction: Contraction | None = None
    products: Products | None = None

    @cached_property
    def blocks(self) -> list[Block]:
        """The layer's wiring, which the weights' shapes, the reference and the fused kernels all follow.

        The scalars of the last block's result are what the readout takes.
        """
        sent = Features("sent", self.input.widths)
        messages = Features("message", self.message_widths)
        mixed_irreps = self.outputs if self.products else self.targets
        mixed = Features("mixed", {irrep: self.mixed_width(irrep) for irrep in mixed_irreps})

        blocks: list[Block] = [Mix("mix_in", self.input, sent, self.sources)]
        if self.biases:
            blocks.append(Bias("bias_in", sent, sent))
        blocks.append(Convolution("convolve", sent, messages, self.paths))
        if self.products:
            blocks += self._product_blocks(messages, mixed, self.products)
        else:
            blocks.append(Mix("mix_out", messages, mixed, self.targets))
        if self.biases:
            blocks.append(Bias("bias_out", mixed, mixed))
        if self.contraction:
            return blocks + self._mace_blocks(mixed, self.contraction)
        blocks += self._self_connection_to(mixed)
        blocks.append(Gate("gate", mixed, self.output, self.gain, self.norm))
        return blocks

    def _product_blocks(self, messages: Features, mixed: Features, products: Products) -> list[Block]:
        """Return the blocks that mix the messages, multiply them with each other, and mix the products."""
        factors = Features("factors", dict.fromkeys(self.targets, products.width))
        coupled = Features("coupled", dict.fromkeys(self.outputs, products.width))
        return [
            Mix("mix_out", messages, factors, self.targets),
            SymmetricContraction("contract", factors, coupled, products.couplings),
            Mix("mix_product", coupled, mixed, self.outputs),
        ]

    def _mace_blocks(self, mixed: Features, contraction: Contraction) -> list[Block]:
        """Return the blocks of a MACE layer from its mixed messages on."""
        blocks: list[Block] = []
        factors = mixed
        if contraction.selects:
            selected = self._features("selected", self.targets)
            blocks.append(Connection("select", factors, selected, self.targets))
            factors = selected
        if contraction.density:
            diluted = self._features("diluted", self.targets)
            blocks.append(Dilution("dilute", factors, diluted))
            factors = diluted
        coupled = self._features("coupled", self.outputs)
        blocks.append(SymmetricContraction("contract", factors, coupled, contraction.couplings))
        blocks.append(Mix("mix_product", coupled, self.output, self.outputs))
        blocks += self._self_connection_to(self.output)
        if contraction.hidden:
            hidden = Features("hidden", {SCALAR: contraction.hidden})
            blocks.append(Mix("hidden", self.output, hidden, [SCALAR]))
            blocks.append(Gate("activate", hidden, Features("read", hidden.widths), self.gain))
        return blocks

    def _self_connection_to(self, result: Features) -> list[Block]:
        if not self.connected:
            return []
        if self.self_connection == "shared":
            return [Mix("skip", self.input, result, self.connected)]
        return [Connection("self_connection", self.input, result, self.connected)]

    def _features(self, name: str, irreps: Iterable[Irrep]) -> Features:
        return Features(name, {irrep: self.width(irrep) for irrep in irreps})

    def weight_shapes(self, species: int, atoms: int = 0, pairs: int = 0) -> Shapes:
        """Return the shapes of all blocks' weights by name, in the order in which models store them."""
        first = [block for block in self.blocks if block.name in _BLOCKS_STORED_FIRST]
        others = [block for block in self.blocks if block.name not in _BLOCKS_STORED_FIRST]
        shapes: Shapes = {}
        for block in first + others:
            shapes |= block.weight_shapes(Counts(species, atoms, pairs))
        return shapes

    @cached_property
    def input(self) -> Features:
        return Features("input", {irrep: self.source_width(irrep) for irrep in self.sources})

    @cached_property
    def output(self) -> Features:
        return self._features("output", self.outputs)

    @cached_property
    def sources(self) -> list[Irrep]:
        """The irreps of the input."""
        return sorted({path.source for path in self.paths})

    @cached_property
    def targets(self) -> list[Irrep]:
        """The irreps of the messages. Even scalars come first."""
        return sorted({path.target for path in self.paths})

    @cached_property
    def outputs(self) -> list[Irrep]:
        """The irreps of the output."""
        multiplying = self.contraction or self.products
        return list(multiplying.outputs) if multiplying else self.targets

    @cached_property
    def gated(self) -> list[Irrep]:
        """The irreps that are multiplied by gates."""
        if self.contraction:
            return []
        return [irrep for irrep in self.outputs if irrep.degree > 0]

    @cached_property
    def connected(self) -> list[Irrep]:
        """The irreps that a self-connection carries from input to output."""
        if not self.self_connection:
            return []
        return [irrep for irrep in self.outputs if irrep in self.sources]

    def paths_to(self, target: Irrep) -> list[Path]:
        return [path for path in self.paths if path.target == target]

    def source_width(self, irrep: Irrep) -> int:
        return self.source_widths[irrep.degree]

    def width(self, irrep: Irrep) -> int:
        return self.widths[irrep.degree]

    def mixed_width(self, irrep: Irrep) -> int:
        """Return the channels of an irrep before the gate, where the even scalars are followed by the gates."""
        if irrep == SCALAR:
            return self.width(irrep) + sum(map(self.width, self.gated))
        return self.width(irrep)

    def path_widths(self, paths: Sequence[Path]) -> list[int]:
        return [self.source_width(path.source) for path in paths]

    @cached_property
    def radial_width(self) -> int:
        """The number of radial weights that a pair has."""
        return sum(self.path_widths(self.paths))

    @cached_property
    def message_widths(self) -> dict[Irrep, int]:
        return {target: sum(self.path_widths(self.paths_to(target))) for target in self.targets}

    @property
    def read_width(self) -> int:
        """The number of scalars that the layer gives to the readout."""
        if self.contraction and self.contraction.hidden:
            return self.contraction.hidden
        return self.widths[0] if self.is_read else 0


@dataclass(frozen=True)
class Layout:
    """The shape of a whole network.

    Each layer's radial weights come from a table. With `knots`, its rows are the control points of a spline with that
    many intervals. Without, they are every pair's weights and then every pair's slopes.
    """

    layers: tuple[LayerLayout, ...]
    l_max: int  # of the harmonics
    knots: int | None

    @classmethod
    def plan(
        cls,
        layers: int,
        widths: Sequence[int],
        parity: bool,
        knots: int | None,
        paths: Sequence[Sequence[int]] | None = None,
        embedding_width: int | None = None,
        self_connection: Literal["element", "shared", "separate"] = "element",
        first_self_connection: bool = False,
        **layer_options: Any,
    ) -> "Layout":
        """Return gated layers, with every path that the scalar embedding can feed and that can reach the output.

        `widths` are by degree. If `paths` lists the degrees that may be coupled, the features have no parity.
        """
        l_max = len(widths) - 1
        if self_connection == "separate":  # the kernels get a matrix for each species, however those are stored
            self_connection = "element"
        if paths is None:
            irreps = _irreps(l_max, parity)
            allowed = allowed_paths(irreps, l_max, irreps)
        else:
            allowed = _paths_without_parity(paths)

        available = [{SCALAR}]  # the irreps that can reach each layer's input
        for _ in range(layers - 1):
            available.append({path.target for path in allowed if path.source in available[-1]})
        needed = [SCALAR]  # by the layer after the one that is being planned
        planned: list[LayerLayout] = []
        for number in reversed(range(layers)):
            is_first = number == 0
            layer = LayerLayout(
                paths=tuple(path for path in allowed if path.source in available[number] and path.target in needed),
                source_widths=(embedding_width or widths[0],) if is_first else tuple(widths),
                widths=tuple(widths),
                # Without one in the first layer, a lone atom has exactly its reference energy.
                self_connection=None if is_first and not first_self_connection else self_connection,
                is_read=number == layers - 1,
                **layer_options,
            )
            planned.insert(0, layer)
            needed = layer.sources
        return cls(tuple(planned), l_max, knots)

    @classmethod
    def plan_with_products(
        cls, layers: int, widths: Sequence[int], knots: int | None, factors: int, first_l_max: int
    ) -> "Layout":
        """Return gated layers with products of up to so many `factors`, of which every one is read.

        The first layer's messages, which come from scalars and so are cheap, have degrees up to `first_l_max`. A cubic
        crystal has no moment of degree 1, 2 or 3, so without those the network would hardly see its angles.
        """
        l_max = len(widths) - 1
        hidden = _irreps(l_max, parity=False)
        planned = []
        for number in range(layers):
            is_first = number == 0
            sources = [SCALAR] if is_first else hidden
            outputs = [SCALAR] if number == layers - 1 else hidden
            highest = first_l_max if is_first else l_max
            couplings: list[Coupling] = []
            for irrep in outputs:
                couplings += independent_couplings(highest, factors, irrep.degree)
            layer = LayerLayout(
                paths=tuple(allowed_paths(sources, highest, _irreps(highest, parity=False))),
                source_widths=tuple(widths),
                widths=tuple(widths),
                self_connection=None if is_first else "element",
                is_read=True,
                products=Products(tuple(outputs), tuple(couplings), min(widths)),
            )
            planned.append(layer)
        return cls(tuple(planned), first_l_max, knots)

    @property
    def degrees(self) -> list[Degrees]:
        """The degrees of the Clebsch–Gordan tensors that the paths and the couplings use."""
        degrees: set[Degrees] = set()
        for layer in self.layers:
            degrees.update(path.degrees for path in layer.paths)
            multiplying = layer.contraction or layer.products
            for coupling in multiplying.couplings if multiplying else ():
                degrees.update(coupling.steps)
        return sorted(degrees)


def allowed_paths(sources: Sequence[Irrep], l_max: int, targets: Sequence[Irrep]) -> list[Path]:
    """Return all paths that respect rotations and mirrors, in a layer's order."""
    paths = []
    for target, source, harmonic in product(targets, sources, range(l_max + 1)):
        respects_rotations = abs(source.degree - harmonic) <= target.degree <= source.degree + harmonic
        product_is_odd = source.odd != Irrep.of_harmonics(harmonic).odd
        if respects_rotations and product_is_odd == target.odd:
            paths.append(Path(source, harmonic, target))
    return paths


def _irreps(l_max: int, parity: bool) -> list[Irrep]:
    """Return both irreps of each degree or, without `parity`, only that of the harmonics."""
    if parity:
        return [Irrep(degree, odd) for degree, odd in product(range(l_max + 1), (False, True))]
    return [Irrep.of_harmonics(degree) for degree in range(l_max + 1)]


def _paths_without_parity(degrees: Sequence[Sequence[int]]) -> list[Path]:
    paths = {Path(Irrep(source, odd=False), harmonic, Irrep(target, odd=False)) for source, harmonic, target in degrees}
    return sorted(paths, key=lambda path: (path.target, path.source, path.harmonic))
