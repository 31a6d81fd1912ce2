"""Irreducible representations (irreps) of rotations and mirrors, and the ways in which features are multiplied."""

from typing import NamedTuple

Degrees = tuple[int, int, int]  # of the two factors of a tensor product, and of its result


class Irrep(NamedTuple):
    """The way in which a feature changes under rotations and mirrors. It is printed as in e3nn: `0e`, `1o`."""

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
    """A chain of tensor products of one atom's features.

    It starts from the features of degree `first`. Each entry of `steps` multiplies the result so far by the features
    of the entry's second degree.
    """

    first: int
    steps: tuple[Degrees, ...]

    @property
    def degree(self) -> int:
        """The degree of the result."""
        return self.steps[-1][2] if self.steps else self.first

    @property
    def factor_degrees(self) -> list[int]:
        return [self.first, *(degrees[1] for degrees in self.steps)]

    def beginnings(self) -> list["Coupling"]:
        """Return the chains of the first product, the first two and so on, up to the whole chain."""
        return [Coupling(self.first, self.steps[: count + 1]) for count in range(len(self.steps))]
