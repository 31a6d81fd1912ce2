"""What the kernels need to know about a network: its irreps, its paths and where they lie in memory.

Features are one matrix per irrep, of shape (atoms × components, channels), atom by atom. Channels fill the
vector lanes, and mixing them is a single matrix product with no reshaping.
"""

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
    """Paths are sorted by target. Radial weights have one block of channels per path, in this order, and
    the messages of a target have one block for each of its paths.
    """

    paths: tuple[Path, ...]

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
        return [target for target in self.targets if target in self.sources]

    def paths_to(self, target: Irrep) -> list[Path]:
        return [path for path in self.paths if path.target == target]

    def blocks_before_gate(self, target: Irrep) -> int:
        return 1 + len(self.gated) if target == SCALAR else 1


@dataclass(frozen=True)
class Layout:
    layers: tuple[LayerLayout, ...]
    channels: int
    l_max: int
    radial_basis: int

    @classmethod
    def plan(cls, layers: int, l_max: int, parity: bool, channels: int, radial_basis: int) -> "Layout":
        """Every path that the scalar embedding can feed and that can reach the scalar output."""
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
        for sources in reversed(fed):
            paths = tuple(path for path in allowed if path.source in sources and path.target in needed)
            planned.insert(0, LayerLayout(paths))
            needed = planned[0].sources
        return cls(tuple(planned), channels, l_max, radial_basis)

    def number(self, layer: LayerLayout) -> int:
        """Layers with equal paths have the same number, and share their kernels."""
        return self.layers.index(layer)

    @property
    def degrees(self) -> list[Degrees]:
        """The Clebsch–Gordan tensors that the paths use."""
        return sorted({path.degrees for layer in self.layers for path in layer.paths})
