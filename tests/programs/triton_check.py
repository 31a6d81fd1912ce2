"""The Triton kernels without a GPU: triton_check.py interpret | nequip ARCHITECTURE | mace ARCHITECTURE

It is a program because Triton decides on import whether it interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from hvdtrain.config.loading import with_defaults
from hvdtrain.config.presets import preset_defaults
from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.kernels.startup_check import check_against_reference
from hvdtrain.kernels.triton import kernels as triton_kernels
from hvdtrain.kernels.triton.kernels import TritonKernels
from hvdtrain.models.mace import Mace
from hvdtrain.models.nequip import NequIP, NequIPArchitecture
from hvdtrain.models.potential import Potential
from tests import samples

DEFAULT_SHAPE = with_defaults(ModelConfig(), preset_defaults("nequip", "balanced"), "model.").model_dump(
    include=set(NequIPArchitecture.shape_keys) - {"radial_hidden"}
)


def network_and_kernels(dtype, **shape):
    torch.manual_seed(0)
    network = NequIP(["Cu", "Au"], 3.5, radial_hidden=[4], average_neighbours=10, dtype=dtype, **shape)
    return network, TritonKernels(network.layout, network.coefficients.by_degrees(), dtype)


def force_loss_gradients(network, frames, dtype=torch.float64):
    pairs = [find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 3.5) for atoms in frames]
    graph = Graph.join([(atoms.numbers == 79) * 1 for atoms in frames], pairs, dtype)
    prediction = Potential(network, ["Cu", "Au"], 3.5)(graph)
    loss = prediction["energy"].sum() + prediction["forces"].square().sum()
    return [prediction["forces"], *torch.autograd.grad(loss, list(network.parameters()))]


def interpret():
    for dtype, shape in [
        (torch.float64, {"layers": 3, "l_max": 2, "features": [3, 2, 1], "parity": False, "radial_knots": 8}),
        (torch.float32, {"layers": 4, "l_max": 1, "features": 2, "parity": True}),
        (torch.float64, {"layers": 2, "l_max": 1, "features": 2, "parity": False, "radial_knots": 8, "products": 2}),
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
    triton_kernels.ATOMS_PER_SHARE = 2  # so that even these few atoms are shared out
    actual = [force_loss_gradients(network, frames) for frames in batches]
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    print("agrees in training")


class NoGpu:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def resources(kernel):
    """The registers of a thread, and the bytes that it keeps in slow memory because they have run out."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": usage["REG"], "spilled": usage["STACK"] + usage["LOCAL"]}


def compile_for(architecture, network):
    """Compile what a training step launches, with the warps and the alignments of those launches."""
    triton.runtime.driver.set_active(NoGpu(architecture))
    kernels = network._kernels = TritonKernels(network.layout, network.coefficients.by_degrees(), torch.float32)
    frames = [samples.crystal(np.random.RandomState(0))]
    for kernel in kernels.compile_ahead(lambda: force_loss_gradients(network, frames, torch.float32)):
        assert f"sm_{architecture}" in kernel.asm["ptx"]
        conversions = kernel.asm["ttgir"].count("ttg.convert_layout")
        print(json.dumps({"name": kernel.name, "conversions": conversions} | resources(kernel)))


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    elif sys.argv[1] == "nequip":
        compile_for(int(sys.argv[2]), network_and_kernels(torch.float32, **DEFAULT_SHAPE)[0])
    else:
        shape = {"layers": 2, "l_max": 1, "features": 128, "radial_hidden": [], "radial_basis": 8, "radial_knots": 64}
        compile_for(int(sys.argv[2]), Mace(["Cu", "Au"], 3.5, **shape, average_neighbours=1, dtype=torch.float32))
