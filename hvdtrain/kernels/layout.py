"""What the kernels need to know about a network: its irreps, its paths and where they lie in memory.

Features are one matrix per irrep, of shape (atoms × components, channels), atom by atom. Channels fill the
vector lanes, and mixing them is a single matrix product with no reshaping.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Degrees = tuple[int, int, int]  # of the sender's features, the harmonic and the message

# These keep unit variance through the gate. They are part of the model format, and have the digits of
# e3nn's sampled estimates so that weights carry over from models built on it.
SILU_GAIN = 1.6791767923989418
TANH_GAIN = 1.5937334472592695
NORM_EPSILON = 1e-12


class Irrep(NamedTuple):
    degree: int
    odd: bool  # changes sign under inversion

    @property
    def components(self) -> int:
        return 2 * self.degree + 1

    def __str__(self) -> str:
        return f"{self.degree}{'o' if self.odd else 'e'}"

    @classmethod
    def of_harmonics(cls, degree: int) -> "Irrep":
        return cls(degree, odd=degree % 2 == 1)


SCALAR = Irrep(0, odd=False)


class Path(NamedTuple):
    """The product of one irrep of the sender with one degree of the harmonics, projected on one irrep."""

    source: Irrep
    harmonic: int
    target: Irrep

    @property
    def degrees(self) -> Degrees:
        return self.source.degree, self.harmonic, self.target.degree


class Coupling(NamedTuple):
    """A product of an atom's own features: those of degree `first`, times those of each step's second degree."""

    first: int
    steps: tuple[Degrees, ...]

    @property
    def degree(self) -> int:
        return self.steps[-1][2] if self.steps else self.first


class Contraction(NamedTuple):
    """MACE's symmetric contraction, which takes the gate's place: a weighted sum of couplings for each output."""

    outputs: tuple[Irrep, ...]
    couplings: tuple[Coupling, ...]
    selects: bool  # whether each species first mixes its messages in its own way
    density: bool  # whether messages are divided by one more than a learnt density
    hidden: int  # the width of a hidden layer before the readout, or 0


@dataclass(frozen=True)
class LayerLayout:
    """Paths are sorted by target, and each has its source's channels. Radial weights have one block of channels
    per path, in this order, and the messages of a target have one block for each of its paths.
    """

    paths: tuple[Path, ...]
    source_widths: tuple[int, ...]  # channels, by degree
    widths: tuple[int, ...]
    self_connection: Literal["element", "shared"] | None
    is_read: bool  # whether its scalars go to the readout
    gain: float = SILU_GAIN
    norm: bool = False  # an RMS norm before the gate
    biases: bool = False  # on the scalars, after each mix
    contraction: Contraction | None = None

    @cached_property
    def sources(self) -> list[Irrep]:
        return sorted({path.source for path in self.paths})

    @cached_property
    def targets(self) -> list[Irrep]:
        """Even scalars come first. They hold a block of gates for each irrep in `gated`, after their own."""
        return sorted({path.target for path in self.paths})

    @cached_property
    def outputs(self) -> list[Irrep]:
        return list(self.contraction.outputs) if self.contraction else self.targets

    @cached_property
    def gated(self) -> list[Irrep]:
        return [target for target in self.targets if target.degree > 0 and not self.contraction]

    @cached_property
    def connected(self) -> list[Irrep]:
        """The irreps that a self-connection carries from input to output."""
        return [irrep for irrep in self.outputs if self.self_connection and irrep in self.sources]

    def paths_to(self, target: Irrep) -> list[Path]:
        return [path for path in self.paths if path.target == target]

    def source_width(self, irrep: Irrep) -> int:
        return self.source_widths[irrep.degree]

    def width(self, irrep: Irrep) -> int:
        return self.widths[irrep.degree]

    def mixed_width(self, irrep: Irrep) -> int:
        return self.width(irrep) + sum(map(self.width, self.gated)) * (irrep == SCALAR)

    def path_widths(self, paths: Sequence[Path]) -> list[int]:
        return [self.source_width(path.source) for path in paths]

    @cached_property
    def radial_width(self) -> int:
        return sum(self.path_widths(self.paths))

    @cached_property
    def message_widths(self) -> dict[Irrep, int]:
        return {target: sum(self.path_widths(self.paths_to(target))) for target in self.targets}

    @property
    def read_width(self) -> int:
        return (self.contraction.hidden if self.contraction else 0) or self.widths[0] * self.is_read

    def weight_shapes(self, species: int, atoms: int = 0, pairs: int = 0) -> dict[str, tuple[int, ...]]:
        """Matrices are (inputs, outputs), and are divided on use by the root of their inputs. Stacks with a matrix
        for each species, and arrays with a row for each atom, are used as they are."""
        shapes: dict[str, tuple[int, ...]] = {
            **{f"mix_in.{source}": (self.source_width(source),) * 2 for source in self.sources},
            **{f"mix_out.{target}": (self.message_widths[target], self.mixed_width(target)) for target in self.targets},
        }
        name, stack = ("skip", ()) if self.self_connection == "shared" else ("self_connection", (species,))
        shapes |= {f"{name}.{i}": (*stack, self.source_width(i), self.mixed_width(i)) for i in self.connected}
        if self.biases:
            shapes |= {"bias_in": (atoms, self.source_widths[0]), "bias_out": (atoms, self.mixed_width(SCALAR))}
        if self.norm:
            shapes["norm"] = (atoms, sum(map(self.mixed_width, self.targets)))
        if own := self.contraction:
            width = self.widths[0]
            shapes |= {f"select.{target}": (species, width, width) for target in self.targets if own.selects}
            shapes |= {"density": (2 * pairs, 1)} if own.density else {}  # each pair's share, and then its slope
            shapes["product"] = (atoms, len(own.couplings) * width)
            shapes |= {f"mix_product.{irrep}": (width, width) for irrep in own.outputs}
            shapes |= {f"hidden.{SCALAR}": (width, own.hidden)} if own.hidden else {}
        return shapes


def allowed_paths(sources: Sequence[Irrep], l_max: int, targets: Sequence[Irrep]) -> list[Path]:
    """All that respect rotations and mirrors, in a layer's order."""
    return [
        Path(source, harmonic, target)
        for target in targets
        for source in sources
        for harmonic in range(l_max + 1)
        if abs(source.degree - harmonic) <= target.degree <= source.degree + harmonic
        and (source.odd + harmonic + target.odd) % 2 == 0
    ]


@dataclass(frozen=True)
class Layout:
    """Radial weights come from a table. With `knots`, its rows are the control points of a cubic B-spline with that
    many intervals, the last four of them zero. Without, they are every pair's weights and then every pair's slopes.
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
        **others: Any,
    ) -> "Layout":
        """Gated layers, with every path that the scalar embedding can feed and that can reach the scalar output.

        Features have no parity if `paths` lists the degrees that may be coupled. `others` go to each layer.
        """
        l_max = len(widths) - 1
        if self_connection == "separate":  # the kernels get a matrix for each species, however those are stored
            self_connection = "element"
        if paths is None:
            irreps = [Irrep(n, odd) for n in range(l_max + 1) for odd in (False, True) if parity or odd == (n % 2 == 1)]
            allowed = allowed_paths(irreps, l_max, irreps)
        else:
            ordered = sorted({(target, source, harmonic) for source, harmonic, target in paths})
            allowed = [Path(Irrep(s, odd=False), harmonic, Irrep(t, odd=False)) for t, s, harmonic in ordered]
        fed = [{SCALAR}]
        for _ in range(layers - 1):
            fed.append({path.target for path in allowed if path.source in fed[-1]})
        needed = [SCALAR]
        planned: list[LayerLayout] = []
        for number, sources in reversed(list(enumerate(fed))):
            layer = LayerLayout(
                tuple(path for path in allowed if path.source in sources and path.target in needed),
                tuple(widths) if number else (embedding_width or widths[0],),
                tuple(widths),
                # Without one in the first layer, a lone atom has exactly its reference energy.
                self_connection if number or first_self_connection else None,
                is_read=not planned,
                **others,
            )
            planned.insert(0, layer)
            needed = layer.sources
        return cls(tuple(planned), l_max, knots)

    def number(self, layer: LayerLayout) -> int:
        """Equal layers have the same number, and share their kernels."""
        return self.layers.index(layer)

    @property
    def degrees(self) -> list[Degrees]:
        """The Clebsch–Gordan tensors that the paths and the couplings use."""
        couplings = (coupling for layer in self.layers if layer.contraction for coupling in layer.contraction.couplings)
        steps = {step for coupling in couplings for step in coupling.steps}
        return sorted(steps | {path.degrees for layer in self.layers for path in layer.paths})
