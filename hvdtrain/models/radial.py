"""The radial networks, which turn a pair's length into a weight for each path and channel.

Lengths are in units of the cutoff. Functions that take matrices take those of every layer.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from ase.data import atomic_numbers, covalent_radii
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.layout import LayerLayout
from hvdtrain.kernels.passes import DenseWithSlopes

# Puts the radial network's first activations in SiLU's curved range. With nequip's 2 / cutoff², the network
# starts out almost linear and learns more slowly.
BASIS_SCALE = 0.5

Matrices = Sequence[Sequence[Tensor]]


def polynomial_envelope(x: Tensor, order: int = 6) -> Tensor:
    """Falls from 1 at x = 0 to 0 at x = 1, where its first two derivatives vanish too."""
    p = order
    return (1 - x**p * ((p + 1) * (p + 2) / 2 - x * (p * (p + 2) - p * (p + 1) / 2 * x))) * (x < 1)


def xplor_envelope(x: Tensor, start: float) -> Tensor:
    """Is 1 up to `start`. Its curvature jumps there and at x = 1."""
    square = x.square().clamp(start**2, 1)
    return (1 - square).square() * (1 + 2 * square - 3 * start**2) / (1 - start**2) ** 3


class Basis(nn.Module):
    """sin(πfx) / 2x for each frequency f, faded out towards the cutoff.

    The Agnesi transform (Witt et al., J. Chem. Phys. 159, 164101, 2023) first maps the length to a number that falls
    from 1 Å to 0, most steeply near the mean of the pair's covalent radii.
    """

    radii: Tensor
    _frequencies: Tensor

    def __init__(
        self,
        elements: Sequence[str],
        cutoff: float,
        count: int,
        dtype: torch.dtype,
        frequencies: Sequence[float] | None = None,
        envelope_order: int = 6,
        xplor_start: float | None = None,
        agnesi: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.count, self._cutoff, self._order, self._start, self._agnesi = (
            count,
            cutoff,
            envelope_order,
            xplor_start,
            agnesi,
        )
        self._exact = [math.pi * frequency for frequency in frequencies or range(1, count + 1)]
        self.register_buffer("_frequencies", torch.tensor(self._exact, dtype=dtype), persistent=False)
        if agnesi:
            radii = covalent_radii[[atomic_numbers[symbol] for symbol in elements]]
            self.register_buffer("radii", torch.tensor(radii, dtype=torch.float64))

    def forward(self, lengths: Tensor, graph: Graph) -> Tensor:
        """`lengths` have one column, or one for each function."""
        x = lengths
        if self._agnesi:
            a, q, p = self._agnesi
            radii = self.radii.to(x.dtype)[graph.pair_species].mean(0)[:, None]
            ratio = lengths * (self._cutoff / radii)
            x = 1 / (self._cutoff + self._cutoff * a * ratio**q / (1 + ratio ** (q - p)))
        return torch.sin(x * self._frequencies) * (self._envelope(lengths) * BASIS_SCALE / x)

    def with_slopes(self, lengths: Tensor, graph: Graph) -> Tensor:
        """Every pair's values, and then every pair's slopes."""
        with torch.enable_grad():
            columns = lengths.detach()[:, None].repeat(1, self.count).requires_grad_()
            values = self(columns, graph)
            return torch.cat([values.detach(), *torch.autograd.grad(values.sum(), columns)])

    def at_knots(self, knots: int) -> Tensor:
        """At the centre of each B-spline. Those that reach the cutoff get zero, which the networks pass on, so the
        weights and their first two derivatives end there exactly."""
        x = (torch.arange(knots + 4, dtype=torch.float64)[:, None] - 1).abs().clamp(min=1e-9) / knots
        values = torch.sin(x * x.new_tensor(self._exact)) * (self._envelope(x) * BASIS_SCALE / x)
        return values * (torch.arange(knots + 4) < knots)[:, None]

    def _envelope(self, x: Tensor) -> Tensor:
        return (
            polynomial_envelope(x, self._order)
            if self._start is None
            else xplor_envelope(x, self._start / self._cutoff)
        )


def uniform_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-math.sqrt(3), math.sqrt(3)))


def new_matrices(sizes: Sequence[int], dtype: torch.dtype) -> nn.ParameterList:
    return nn.ParameterList(uniform_parameter(*shape, dtype=dtype) for shape in pairwise(sizes))


def scales(sizes: Sequence[int], divisor: float) -> list[float]:
    """Of each matrix. SiLU roughly halves the variance of what enters those after the first."""
    factors = [math.sqrt((2 if n else 1) / size) for n, size in enumerate(sizes)]
    return [*factors[:-1], factors[-1] / divisor]


def evaluate(basis: Tensor, matrices: Matrices, factors: Sequence[float]) -> Iterator[Tensor]:
    """`basis` already has the first factor. The layers' hidden parts have the same shapes, and run as one."""
    *hidden, last = zip(*matrices, strict=True)
    values = basis.expand(len(last), -1, -1)
    for level, factor in zip(hidden, factors[1:], strict=True):
        values = torch.nn.functional.silu(values @ torch.stack(level)) * factor
    return (own @ matrix for own, matrix in zip(values.unbind(), last, strict=True))


def values_and_slopes(
    kernels: GeneratedKernels, basis: Tensor, matrices: Matrices, factors: Sequence[float]
) -> Iterator[Tensor]:
    """The tables of networks that are evaluated for every pair. `basis` has the first factor, and its slopes."""
    for first, *others in matrices:
        values = basis @ first
        for matrix, factor in zip(others, factors[1:], strict=True):
            values = DenseWithSlopes.apply(kernels, values, matrix, factor)
        yield values


def density_shares(basis: Tensor, weights: Tensor, with_slopes: bool) -> Tensor:
    """What each pair adds to the density of both its atoms."""
    if not with_slopes:
        return torch.tanh((basis @ weights).square())
    values, slopes = (basis @ weights).view(2, len(basis) // 2, 1)
    shares = torch.tanh(values.square())
    return torch.cat([shares, 2 * values * slopes * (1 - shares.square())])


def times_length_powers(table: Tensor, layer: LayerLayout, lengths: Tensor, cutoff: float, with_slopes: bool) -> Tensor:
    """A harmonic of a vector is that of its direction, times its length in Å to the power of the degree."""
    widths = zip(layer.paths, layer.path_widths(layer.paths), strict=True)
    degrees = torch.cat([lengths.new_full((width,), path.harmonic) for path, width in widths])
    powers = (cutoff * lengths[:, None]) ** degrees
    if not with_slopes:
        return table * powers
    values, slopes = table.view(2, *powers.shape)
    return torch.cat([values * powers, (slopes + values * degrees / lengths[:, None]) * powers])
