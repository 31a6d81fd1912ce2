"""What the kernels need to know about a network: its irreps, its paths and where they lie in memory.

Features are one matrix per irrep, of shape (atoms × components, channels), atom by atom. Channels fill the
vector lanes, and mixing them is a single matrix product with no reshaping.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Degrees = tuple[int, int, int]  # of the sender's features, the harmonic and the message


class Irrep(NamedTuple):
    degree: int
    odd: bool  # changes sign under inversion

    @property
    def components(self) -> int:
        return 2 * self.degree + 1

    def __str__(self) -> str:
        return f"{self.degree}{'o' if self.odd else 'e'}"


SCALAR = Irrep(0, odd=False)


class Path(NamedTuple):
    """The product of one irrep of the sender with one degree of the harmonics, projected on one irrep."""

    source: Irrep
    harmonic: int
    target: Irrep

    @property
    def degrees(self) -> Degrees:
        return self.source.degree, self.harmonic, self.target.degree


@dataclass(frozen=True)
class LayerLayout:
    """Paths are sorted by target, and each has its source's channels. Radial weights have one block of channels
    per path, in this order, and the messages of a target have one block for each of its paths.
    """

    paths: tuple[Path, ...]
    widths: tuple[int, ...]  # channels, by degree
    self_connection: bool

    @cached_property
    def sources(self) -> list[Irrep]:
        return sorted({path.source for path in self.paths})

    @cached_property
    def targets(self) -> list[Irrep]:
        """Even scalars come first. They hold a block of gates for each irrep in `gated`, after their own."""
        return sorted({path.target for path in self.paths})

    @cached_property
    def gated(self) -> list[Irrep]:
        return [target for target in self.targets if target.degree > 0]

    @cached_property
    def connected(self) -> list[Irrep]:
        """The irreps that a self-connection carries from input to output."""
        return [target for target in self.targets if self.self_connection and target in self.sources]

    def paths_to(self, target: Irrep) -> list[Path]:
        return [path for path in self.paths if path.target == target]

    def width(self, irrep: Irrep) -> int:
        return self.widths[irrep.degree]

    def path_widths(self, paths: Sequence[Path]) -> list[int]:
        return [self.width(path.source) for path in paths]

    @cached_property
    def radial_width(self) -> int:
        return sum(self.path_widths(self.paths))

    @cached_property
    def message_widths(self) -> dict[Irrep, int]:
        return {target: sum(self.path_widths(self.paths_to(target))) for target in self.targets}

    @cached_property
    def widths_before_gate(self) -> dict[Irrep, int]:
        gates = sum(map(self.width, self.gated))
        return {target: self.width(target) + gates * (target == SCALAR) for target in self.targets}

    def weight_shapes(self, species: int) -> dict[str, tuple[int, ...]]:
        """Matrices are (inputs, outputs), and are divided on use by the root of their inputs. Stacks with a matrix
        for each species are used as they are."""
        mixed = self.widths_before_gate
        return {
            **{f"mix_in.{source}": (self.width(source), self.width(source)) for source in self.sources},
            **{f"mix_out.{target}": (self.message_widths[target], mixed[target]) for target in self.targets},
            **{f"self_connection.{irrep}": (species, self.width(irrep), mixed[irrep]) for irrep in self.connected},
        }


@dataclass(frozen=True)
class Layout:
    """Radial weights come from a table. With `knots`, its rows are the control points of a cubic B-spline with that
    many intervals, the last four of them zero. Without, they are every pair's weights and then every pair's slopes.
    """

    layers: tuple[LayerLayout, ...]
    l_max: int
    knots: int | None

    @classmethod
    def plan(cls, layers: int, widths: Sequence[int], parity: bool, knots: int | None) -> "Layout":
        """Every path that the scalar embedding can feed and that can reach the scalar output."""
        l_max = len(widths) - 1
        degrees = range(l_max + 1)
        irreps = [Irrep(n, odd) for n in degrees for odd in (False, True) if parity or odd == (n % 2 == 1)]
        allowed = [
            Path(source, harmonic, target)
            for target in irreps
            for source in irreps
            for harmonic in degrees
            if abs(source.degree - harmonic) <= target.degree <= source.degree + harmonic
            and (source.odd + harmonic + target.odd) % 2 == 0
        ]
        fed = [{SCALAR}]
        for _ in range(layers - 1):
            fed.append({path.target for path in allowed if path.source in fed[-1]})
        needed = [SCALAR]
        planned: list[LayerLayout] = []
        for number, sources in reversed(list(enumerate(fed))):
            paths = tuple(path for path in allowed if path.source in sources and path.target in needed)
            # Without a self-connection in the first layer, a lone atom has exactly its reference energy.
            planned.insert(0, LayerLayout(paths, tuple(widths), self_connection=number > 0))
            needed = planned[0].sources
        return cls(tuple(planned), l_max, knots)

    def number(self, layer: LayerLayout) -> int:
        """Layers with equal paths have the same number, and share their kernels."""
        return self.layers.index(layer)

    @property
    def degrees(self) -> list[Degrees]:
        """The Clebsch–Gordan tensors that the paths use."""
        return sorted({path.degrees for layer in self.layers for path in layer.paths})
