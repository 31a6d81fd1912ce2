"""The arithmetic in a step of M, beside the most that one thread can do in that time."""

import timeit
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import ase.io
import numpy as np
import torch

from benchmarks import turns
from benchmarks.harness import Options, spread
from benchmarks.inputs import AS_NEQUIP, CUTOFF, MODELS, MPTRJ, data_file, model_m
from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.kernels.expressions import in_order
from hvdtrain.kernels.formulas import flattened
from hvdtrain.kernels.harmonics import nonzero_terms
from hvdtrain.kernels.kernel_types import ConvolutionKernel, Loop
from hvdtrain.kernels.program import plan_program
from hvdtrain.models.nequip import NequIP

BATCH_SIZE = 8


def share_of_peak(options: Options) -> Iterator[str]:
    """The share of a CPU core's peak rate that a step on MPtrj reaches.

    Gates, harmonics, the loss and the optimizer are not counted, so this is a lower bound.
    """
    data = data_file(MPTRJ, options)
    frames = ase.io.read(data, ":")
    atoms = BATCH_SIZE * np.mean([len(frame) for frame in frames])
    pair_counts = [len(find_pairs(frame.positions, frame.cell.array, frame.pbc, CUTOFF).atoms) for frame in frames]
    form = ModelConfig().model_dump(include=set(AS_NEQUIP))
    network = NequIP(["H"], CUTOFF, **MODELS["M"], **form, average_neighbours=1, dtype=torch.float32)
    dense = _dense_flops(network, atoms, form["radial_knots"])
    convolutions = _flops_per_pair(network) * BATCH_SIZE * np.mean(pair_counts)

    program = turns.Program(model_m(data, BATCH_SIZE, replace(options, device="cpu")))
    seconds = turns.take_turns({"step": [program]}, 16, options)["step"].seconds
    peak = _peak_rate(options.size(2048, quick=128))
    yield f"A step reaches {spread((dense + convolutions) / seconds / peak, '.0%')} of {peak / 1e9:.0f} GFLOP/s."
    yield f"Its dense products alone are {spread(dense / seconds / peak, '.0%')}."


def _dense_flops(network: NequIP, atoms: float, knots: int) -> float:
    flops = 0.0
    for layout, layer in zip(network.layout.layers, network.layers, strict=True):
        mixing = sum(irrep.components * layout.width(irrep) ** 2 for irrep in layout.sources)
        for irrep in layout.targets:
            inputs = layout.message_widths[irrep]
            if irrep in layout.connected:
                inputs += layout.width(irrep)
            mixing += irrep.components * inputs * layout.mixed_width(irrep)
        radial = sum(matrix.numel() for matrix in layer.radial)
        # A mixing matrix is applied in four passes, and its gradient costs two more. A radial one costs three in all.
        flops += 2 * (6 * atoms * mixing + 3 * (knots + 4) * radial)
    return flops


def _flops_per_pair(network: NequIP) -> int:
    terms = {degrees: nonzero_terms(tensor) for degrees, tensor in network.coefficients.by_degrees().items()}
    program = plan_program(network.layout, terms, gradient_by_pair=False)
    flops = 0
    for layout in network.layout.layers:
        for step in program.layers[layout].steps:
            for kernel in chain.from_iterable(step.kernels.values()):
                if isinstance(kernel, ConvolutionKernel):
                    flops += sum(map(_loop_flops, kernel.loops))
    return flops


def _loop_flops(loop: Loop) -> int:
    """Count what differs between channels, and one addition to accumulate each result."""
    results = [value for value in flattened(loop.results) if value != 0]
    by_channel = set()
    for expression in in_order(results):
        if expression.is_load:
            differs = expression.arguments[0] not in ("geometry", "knot")
        else:
            differs = not by_channel.isdisjoint(expression.arguments)
        if differs:
            by_channel.add(expression)
    arithmetic = [expression for expression in by_channel if expression.operation in ("add", "multiply")]
    return loop.channels * (len(results) + len(arithmetic))


def _peak_rate(size: int) -> float:
    """Return the best rate of a square float32 product on one thread, by MKL or by oneDNN."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    matrix = torch.rand(size, size)
    products = [
        lambda: matrix @ matrix,
        lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""),
    ]
    seconds = min(timeit.timeit(product, number=1) for product in products * 8)
    torch.set_num_threads(threads)
    return 2 * size**3 / seconds
