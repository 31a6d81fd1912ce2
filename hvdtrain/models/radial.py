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
from hvdtrain.kernels.dense import DenseWithSlopes
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.layout import LayerLayout

# Puts the radial network's first activations in SiLU's curved range. With nequip's 2 / cutoff², the network
# starts out almost linear and learns more slowly.
BASIS_SCALE = 0.5

Matrices = Sequence[Sequence[Tensor]]  # by layer, and then from the basis to the radial weights


def polynomial_envelope(x: Tensor, order: int = 6) -> Tensor:
    """Return a factor that falls from 1 at x = 0 to 0 at x = 1, where its first two derivatives vanish too."""
    p = order
    return (1 - x**p * ((p + 1) * (p + 2) / 2 - x * (p * (p + 2) - p * (p + 1) / 2 * x))) * (x < 1)


def xplor_envelope(x: Tensor, start: float) -> Tensor:
    """Return a factor that is 1 up to `start` and falls to 0 at x = 1. Its curvature jumps at both places."""
    square = x.square().clamp(start**2, 1)
    return (1 - square).square() * (1 + 2 * square - 3 * start**2) / (1 - start**2) ** 3


class Basis(nn.Module):
    """The functions of a length x that a radial network starts from.

    They are sin(πfx) / 2x for each frequency f, faded out towards the cutoff.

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
        self.count = count
        self._cutoff = cutoff
        self._envelope_order = envelope_order
        self._xplor_start = xplor_start  # in Å
        self._agnesi = agnesi
        self._exact_frequencies = [math.pi * frequency for frequency in frequencies or range(1, count + 1)]
        self.register_buffer("_frequencies", torch.tensor(self._exact_frequencies, dtype=dtype), persistent=False)
        if agnesi:
            radii = covalent_radii[[atomic_numbers[symbol] for symbol in elements]]
            self.register_buffer("radii", torch.tensor(radii, dtype=torch.float64))

    def forward(self, lengths: Tensor, graph: Graph) -> Tensor:
        """Return the values (pairs, functions), for `lengths` with one column or with one for each function."""
        x = lengths
        if self._agnesi:
            a, q, p = self._agnesi
            radii = self.radii.to(x.dtype)[graph.pair_species].mean(0)[:, None]
            ratio = lengths * (self._cutoff / radii)
            x = 1 / (self._cutoff + self._cutoff * a * ratio**q / (1 + ratio ** (q - p)))
        return torch.sin(x * self._frequencies) * (self._envelope(lengths) * BASIS_SCALE / x)

    def with_slopes(self, lengths: Tensor, graph: Graph) -> Tensor:
        """Return every pair's values, and then every pair's slopes."""
        with torch.enable_grad():
            columns = lengths.detach()[:, None].repeat(1, self.count).requires_grad_()
            values = self(columns, graph)
            (slopes,) = torch.autograd.grad(values.sum(), columns)
        return torch.cat([values.detach(), slopes])

    def at_knots(self, knots: int) -> Tensor:
        """Return the values at the centre of each B-spline, in float64.

        The splines that reach the cutoff get zero, which the networks pass on, so the radial weights and their first
        two derivatives end there exactly.
        """
        ends_before_cutoff = torch.arange(knots + 4) < knots
        return self._exact_values(_centres(knots)) * ends_before_cutoff[:, None]

    def factors_at_knots(self, knots: int) -> Tensor:
        """Return what the radial weights are multiplied by at the centre of each B-spline, as a column."""
        return torch.ones_like(_centres(knots))

    def _exact_values(self, x: Tensor) -> Tensor:
        return torch.sin(x * x.new_tensor(self._exact_frequencies)) * (self._envelope(x) * BASIS_SCALE / x)

    def _envelope(self, x: Tensor) -> Tensor:
        if self._xplor_start is None:
            return polynomial_envelope(x, self._envelope_order)
        return xplor_envelope(x, self._xplor_start / self._cutoff)


class DecayingBasis(Basis):
    """A basis for a spline that makes radial weights smaller and smoother the longer a pair is than a bond.

    Few frames cannot pin down fine detail between distant atoms, and a network that may fit it there overfits. The
    functions are sines of a variable that falls exponentially from 1 at the bond length to 0 at the cutoff. The
    constants are part of the model format.
    """

    _DECAY_LENGTH = 2.0  # in bond lengths
    _POWER = 3
    _GAIN = 8.0  # with a much smaller one, a new network is nearly linear and learns slowly

    def __init__(
        self, elements: Sequence[str], cutoff: float, count: int, dtype: torch.dtype, order: int, bond_length: float
    ) -> None:
        super().__init__(elements, cutoff, count, dtype, envelope_order=order)
        self._bond = min(bond_length / cutoff, 0.75)

    def factors_at_knots(self, knots: int) -> Tensor:
        return self._GAIN / (1 + (_centres(knots) / self._bond) ** self._POWER)

    def _exact_values(self, x: Tensor) -> Tensor:
        at_cutoff = math.exp((1 - 1 / self._bond) / self._DECAY_LENGTH)
        closeness = (torch.exp((1 - x / self._bond) / self._DECAY_LENGTH) - at_cutoff) / (1 - at_cutoff)
        numbers = torch.arange(1, self.count + 1, dtype=x.dtype)
        return torch.sin(math.pi / 2 * numbers * closeness) / numbers.sqrt() * self._envelope(x)


def _centres(knots: int) -> Tensor:
    """Return the centres of a spline's B-splines, as a column in float64."""
    return (torch.arange(knots + 4, dtype=torch.float64)[:, None] - 1).abs().clamp(min=1e-9) / knots


def uniform_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Return random weights with unit variance."""
    return nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-math.sqrt(3), math.sqrt(3)))


def new_matrices(sizes: Sequence[int], dtype: torch.dtype) -> nn.ParameterList:
    """Return the random matrices of one radial network, whose levels have the given sizes."""
    return nn.ParameterList(uniform_parameter(*shape, dtype=dtype) for shape in pairwise(sizes))


def scales(sizes: Sequence[int], divisor: float) -> list[float]:
    """Return the factor of each matrix, from the `sizes` of their inputs. The last also divides by `divisor`."""
    first, *others = sizes
    # SiLU roughly halves the variance of what enters the matrices after the first.
    factors = [math.sqrt(1 / first)] + [math.sqrt(2 / size) for size in others]
    factors[-1] /= divisor
    return factors


def evaluate(basis: Tensor, matrices: Matrices, factors: Sequence[float | Tensor]) -> Iterator[Tensor]:
    """Return each layer's radial weights in turn, for a `basis` that is already multiplied by the first factor.

    The hidden levels of all layers have the same shapes, and run as one.
    """
    *hidden_levels, last_level = zip(*matrices, strict=True)
    values = basis.expand(len(last_level), -1, -1)
    for level, factor in zip(hidden_levels, factors[1:], strict=True):
        values = torch.nn.functional.silu(values @ torch.stack(level)) * factor
    return (hidden @ matrix for hidden, matrix in zip(values.unbind(), last_level, strict=True))


def values_and_slopes(
    kernels: FusedKernels, basis: Tensor, matrices: Matrices, factors: Sequence[float]
) -> Iterator[Tensor]:
    """Yield what `evaluate` gives and then its slopes, for a `basis` that is followed by its slopes."""
    for first, *others in matrices:
        values = basis @ first
        for matrix, factor in zip(others, factors[1:], strict=True):
            values = DenseWithSlopes.apply(kernels, values, matrix, factor)
        yield values


def density_shares(basis: Tensor, weights: Tensor, with_slopes: bool) -> Tensor:
    """Return what each pair adds to the density of both its atoms, and then its slope if the basis has slopes."""
    if not with_slopes:
        return torch.tanh((basis @ weights).square())
    values, slopes = (basis @ weights).view(2, len(basis) // 2, 1)
    shares = torch.tanh(values.square())
    return torch.cat([shares, 2 * values * slopes * (1 - shares.square())])


def times_length_powers(table: Tensor, layer: LayerLayout, lengths: Tensor, cutoff: float, with_slopes: bool) -> Tensor:
    """Return a table by pairs that turns the harmonics of directions into those of the pairs' vectors in Å.

    Each path's weights are multiplied by the length to the power of the degree of its harmonic.
    """
    widths = zip(layer.paths, layer.path_widths(layer.paths), strict=True)
    degrees = torch.cat([lengths.new_full((width,), path.harmonic) for path, width in widths])
    powers = (cutoff * lengths[:, None]) ** degrees
    if not with_slopes:
        return table * powers
    values, slopes = table.view(2, *powers.shape)
    return torch.cat([values * powers, (slopes + values * degrees / lengths[:, None]) * powers])
