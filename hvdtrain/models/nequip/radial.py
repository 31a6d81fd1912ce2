"""The radial networks, which turn a pair's length into a weight for each path and channel.

Each function takes the matrices of every layer, and lengths in units of the cutoff.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.passes import DenseWithSlopes
from hvdtrain.kernels.reference import envelope

# Puts the radial network's first activations in SiLU's curved range. With nequip's 2 / cutoff², the network
# starts out almost linear and learns more slowly.
BASIS_SCALE = 0.5

Matrices = Sequence[Sequence[Tensor]]


def bessel_basis(lengths: Tensor, count: int) -> Tensor:
    """sin(nπx) / x, faded out. `lengths` may also have a column for each function."""
    x = lengths if lengths.dim() == 2 else lengths[:, None]
    orders = torch.arange(1, count + 1, dtype=x.dtype, device=x.device)
    return torch.sin(x * (math.pi * orders)) * (BASIS_SCALE * envelope(x) * (x < 1) / x)


def basis_at_knots(knots: int, count: int) -> Tensor:
    """At the centre of each B-spline. Those that reach the cutoff get zero, which the networks pass on, so the
    weights and their first two derivatives end there exactly."""
    centres = (torch.arange(knots + 4, dtype=torch.float64) - 1).abs().clamp(min=1e-9) / knots
    return bessel_basis(centres, count) * (torch.arange(knots + 4) < knots)[:, None]


def scales(sizes: Sequence[int], average_neighbours: float) -> list[float]:
    """Of each matrix. SiLU roughly halves the variance of what enters those after the first."""
    factors = [math.sqrt((2 if n else 1) / size) for n, size in enumerate(sizes)]
    return [*factors[:-1], factors[-1] / math.sqrt(average_neighbours)]


def evaluate(basis: Tensor, matrices: Matrices, factors: Sequence[float]) -> Iterator[Tensor]:
    """`basis` already has the first factor. The layers' hidden parts have the same shapes, and run as one."""
    *hidden, last = zip(*matrices, strict=True)
    values = basis.expand(len(last), -1, -1)
    for level, factor in zip(hidden, factors[1:], strict=True):
        values = torch.nn.functional.silu(values @ torch.stack(level)) * factor
    return (own @ matrix for own, matrix in zip(values.unbind(), last, strict=True))


def values_and_slopes(
    kernels: GeneratedKernels, lengths: Tensor, matrices: Matrices, factors: Sequence[float]
) -> Iterator[Tensor]:
    """The tables of a network that is evaluated for every pair."""
    with torch.enable_grad():
        count = len(matrices[0][0])
        columns = lengths.detach()[:, None].repeat(1, count).requires_grad_()
        basis = bessel_basis(columns, count)
        basis = torch.cat([basis.detach(), *torch.autograd.grad(basis.sum(), columns)]) * factors[0]
    for first, *others in matrices:
        values = basis @ first
        for matrix, factor in zip(others, factors[1:], strict=True):
            values = DenseWithSlopes.apply(kernels, values, matrix, factor)
        yield values
