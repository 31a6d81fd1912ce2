"""The Triton kernels without a GPU: triton_check.py interpret | compile ARCHITECTURE... | contraction ARCHITECTURE...

It is a program because Triton decides on import whether it interprets.
"""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.kernels.startup_check import check_against_reference
from hvdtrain.kernels.triton.kernels import TritonKernels
from hvdtrain.models.mace import Mace
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential
from tests import samples

DEFAULT_SHAPE = ModelConfig().model_dump(
    include={"layers", "l_max", "features", "parity", "radial_knots", "self_connections"}
)


def network_and_kernels(dtype, **shape):
    torch.manual_seed(0)
    network = NequIP(["Cu", "Au"], 3.5, radial_hidden=[4], average_neighbours=10, dtype=dtype, **shape)
    return network, TritonKernels(network.layout, network.coefficients.by_degrees(), dtype)


def force_loss_gradients(network, frames):
    pairs = [find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 3.5) for atoms in frames]
    graph = Graph.join([(atoms.numbers == 79) * 1 for atoms in frames], pairs, torch.float64)
    prediction = Potential(network, ["Cu", "Au"], 3.5)(graph)
    loss = prediction["energy"].sum() + prediction["forces"].square().sum()
    return [prediction["forces"], *torch.autograd.grad(loss, list(network.parameters()))]


def interpret():
    for dtype, shape in [
        (torch.float64, {"layers": 3, "l_max": 2, "features": [3, 2, 1], "parity": False, "radial_knots": 8}),
        (torch.float32, {"layers": 4, "l_max": 1, "features": 2, "parity": True}),
    ]:
        network, kernels = network_and_kernels(dtype, **shape)
        check_against_reference(kernels, network.coefficients.by_degrees())  # values, first and second derivatives
        print("agrees", shape)

    # The blocks that only other packages' networks have.
    shape = {
        "layers": 2,
        "l_max": 1,
        "features": 2,
        "radial_hidden": [2],
        "average_neighbours": 3,
        "dtype": torch.float32,
    }
    for network in (
        NequIP(["H"], 3.5, **shape, parity=False, norm=True, head_biases=True, self_connection="shared"),
        Mace(["H"], 3.5, **shape, radial_basis=2, radial_knots=8, max_ell=2, density=True, readout_hidden=2),
    ):
        coefficients = network.coefficients.by_degrees()
        check_against_reference(TritonKernels(network.layout, coefficients, torch.float32), coefficients)
        print("agrees", type(network).__name__)

    # A tile has four edges or two, so an atom of this crystal needs several, and a table has several blocks.
    network, kernels = network_and_kernels(
        torch.float64, layers=2, l_max=1, features=[20, 33], parity=False, radial_knots=9
    )
    batches = [[samples.crystal(np.random.RandomState(0)), samples.dimer(9.0)], [samples.dimer(9.0)]]
    expected = [force_loss_gradients(network, frames) for frames in batches]
    network._kernels = kernels
    actual = [force_loss_gradients(network, frames) for frames in batches]
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    print("agrees in training")


def compile_for(architectures, network, prefix=""):
    module = TritonKernels(network.layout, network.coefficients.by_degrees(), torch.float32).module
    types = dict.fromkeys(("rows", "pairs", "atoms"), "i32")
    types |= dict.fromkeys(("index", "starts", "visits", "species"), "*i64")
    for name, function in vars(module).items():
        is_kernel = isinstance(function, triton.JITFunction) and not name.startswith("_")
        if not is_kernel or not name.startswith(prefix):
            continue
        signature = {parameter: types.get(parameter, "*fp32") for parameter in function.arg_names}
        for architecture in architectures:
            source = triton.compiler.ASTSource(function, signature)
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32))
            assert compiled.asm["cubin"] and f"sm_{architecture}" in compiled.asm["ptx"]
            print("compiled", name, architecture, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    elif sys.argv[1] == "compile":
        compile_for(list(map(int, sys.argv[2:])), network_and_kernels(torch.float32, **DEFAULT_SHAPE)[0])
    else:
        shape = {"layers": 2, "l_max": 1, "features": 128, "radial_hidden": [], "radial_basis": 8, "radial_knots": 64}
        compile_for(
            list(map(int, sys.argv[2:])),
            Mace(["H"], 5.0, **shape, average_neighbours=1, dtype=torch.float32),
            "contract",
        )
