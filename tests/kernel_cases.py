"""Small layouts, their kernels, and random weights and graphs to run them on."""

import pytest
import torch

from hvdtrain.kernels import passes
from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.inputs import Neighbours
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase

SPLINE = Layout.plan(layers=3, widths=[8, 4, 4], parity=True, knots=10)
BY_PAIR = Layout.plan(layers=3, widths=[3, 2], parity=False, knots=None)
TINY = Layout.plan(layers=1, widths=[2], parity=False, knots=None)
DOUBLE = torch.zeros((), dtype=torch.float64)

on_both_layouts = pytest.mark.parametrize("layout", [SPLINE, BY_PAIR], ids=["spline", "by pair"])


def coefficients_of(layout):
    return {degrees: torch.tensor(clebsch_gordan(degrees)) for degrees in layout.degrees}


def kernels_of(layout, kernels_type=c_kernels.CKernels, dtype=torch.float64):
    """Built directly, so that these tests do not lean on the start-up check."""
    return kernels_type(layout, coefficients_of(layout), dtype)


class Case:
    """Random weights on a graph with several tiles of pairs, own images, and pairs beyond the cutoff."""

    def __init__(self, layout, atoms=6, pairs=70):
        generator = torch.Generator().manual_seed(0)

        def random(*shape, scale=1.0):
            return (scale * torch.randn(shape, dtype=torch.float64, generator=generator)).requires_grad_()

        lengths = torch.linspace(0.1, 1.15, pairs)[torch.randperm(pairs, generator=generator), None]
        vectors = torch.nn.functional.normalize(random(pairs, 3).detach()) * lengths
        index = torch.randint(atoms, (2, pairs), generator=generator)
        self.neighbours, self.random = Neighbours(vectors, index, torch.arange(atoms) % 3), random
        width, rows = layout.layers[0].widths[0], layout.knots + 4 if layout.knots else 2 * pairs
        self.embedded, self.readout = random(atoms, width), random(width)
        self.tables = [random(rows, layer.radial_width, scale=0.15) for layer in layout.layers]
        self.leaves = [*self.tables, self.embedded, self.readout]
        self.weights = []
        for layer in layout.layers:
            shapes = layer.weight_shapes(species=3)
            weights = {name: random(*shape, scale=0.2 if len(shape) == 3 else 1) for name, shape in shapes.items()}
            self.weights.append(weights)
            self.leaves += weights.values()

    def run(self, kernels, **changes):
        neighbours = self.neighbours._replace(**changes)
        weights = [others | {"table": table} for others, table in zip(self.weights, self.tables, strict=True)]
        return passes.propagate(kernels, self.embedded, neighbours, weights, self.readout)

    def loss(self, kernels):
        return sum(output.sin().sum() for output in self.run(kernels))


def silu(kernels, values):
    arrays, kernel = {"before": values, "after": torch.empty_like(values)}, kernels.program.silu[Phase.VALUE]
    kernels.run_rows(kernel, len(values), [arrays[name] for name, _ in kernel.arrays])
    return arrays["after"]
