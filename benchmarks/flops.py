"""The arithmetic in a step of M, and the most that one thread can do in a second."""

import timeit
from collections.abc import Sequence
from itertools import chain

import torch
from ase import Atoms

from benchmarks.common import CUTOFF, MODELS
from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.kernels.expressions import Expression, in_order
from hvdtrain.kernels.harmonics import nonzero_terms
from hvdtrain.kernels.operations import ConvolutionKernel, Part
from hvdtrain.kernels.program import Program
from hvdtrain.models.nequip import NequIP


def step_flops(frames: Sequence[Atoms], batch_size: int) -> dict[str, float]:
    """For an average batch and M's default form: the `dense` products, and the `generated` convolutions.

    Gates, harmonics, the loss and the optimizer are left out, so this is a lower bound.
    """
    atoms = batch_size * sum(map(len, frames)) / len(frames)
    pairs = sum(len(find_pairs(f.positions, f.cell.array, f.pbc, CUTOFF).atoms) for f in frames)
    form = ModelConfig().model_dump(include={"radial_knots", "self_connections"})
    network = NequIP(["H"], CUTOFF, **MODELS["M"], **form, average_neighbours=1, dtype=torch.float32)
    terms = {degrees: nonzero_terms(tensor) for degrees, tensor in network.coefficients.by_degrees().items()}
    program, dense, per_pair = Program(network.layout, terms, by_pair=False), 0.0, 0
    for layout, layer in zip(network.layout.layers, network.layers, strict=True):
        mixed = sum(i.components * layout.width(i) ** 2 for i in layout.sources)
        for irrep, outputs in ((i, layout.mixed_width(i)) for i in layout.targets):
            inputs = layout.message_widths[irrep] + layout.width(irrep) * (irrep in layout.connected)
            mixed += irrep.components * inputs * outputs
        # A mixing matrix is applied in four passes, and its gradient costs two more. A radial one costs three in all.
        dense += 2 * (6 * atoms * mixed + 3 * (form["radial_knots"] + 4) * sum(m.numel() for m in layer.radial))
        kernels = chain(*(kernels for step in program.layers[layout].steps for kernels in step.kernels.values()))
        per_pair += sum(_flops(part) for k in kernels if isinstance(k, ConvolutionKernel) for part in k.parts)
    return {"dense": dense, "generated": per_pair * pairs * batch_size / len(frames)}


def _flops(part: Part) -> int:
    """Only what differs between channels counts, with one addition to accumulate each result."""
    results, by_channel = [value for value in chain(*part.results.values()) if value != 0], set[Expression]()
    for step in in_order(results, set()):
        is_load = step.operation == "load"
        if step.arguments[0] not in ("geometry", "knot") if is_load else by_channel.intersection(step.arguments):
            by_channel.add(step)
    return part.channels * (len(results) + sum(step.operation in ("add", "multiply") for step in by_channel))


def peak_flops() -> float:
    """The best rate of a large float32 product on one thread, by MKL or by oneDNN."""
    torch.set_num_threads(1)
    matrix = torch.rand(2048, 2048)
    products = [
        lambda: matrix @ matrix,
        lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""),
    ]
    return 2 * 2048**3 / min(timeit.timeit(product, number=1) for product in products * 8)
