"""The Triton kernels in the interpreter, compiled for a GPU, and on a GPU if there is one."""

import importlib.util
import json

import pytest
import torch

from hvdtrain.models.nequip import NequIP
from tests import harness

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton: run `make peers`"),
]


def test_the_interpreted_kernels_equal_plain_torch_up_to_second_derivatives():
    job = harness.python_job(None, "tests.programs.triton_check", "interpret", env={"TRITON_INTERPRET": "1"})
    assert job.finish().stdout.count("agrees") == 6


def test_every_kernel_of_the_default_model_compiles_for_sm_90_as_it_is_launched_and_spills_nothing(tmp_path):
    job = harness.python_job(None, "tests.programs.triton_check", "nequip", 90, env={"TRITON_CACHE_DIR": str(tmp_path)})
    kernels = [json.loads(line) for line in job.finish().stdout.splitlines()]
    # The geometry and the spline's matrix; four phases of the gate, the convolution, the products and three mixes of
    # three layers; and five kernels for each of two self-connections. The forces need no adjoint of the first mix.
    assert len({kernel["name"] for kernel in kernels}) == 3 + 1 + 4 * 6 * 3 + 5 * 2 - 1
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernels_pass_their_check_on_the_device(dtype):
    shape = {"layers": 3, "l_max": 2, "features": 32, "parity": False, "radial_hidden": [64], "radial_knots": 64}
    shape["products"] = 2
    assert "Triton" in NequIP(["H"], 5.0, **shape, average_neighbours=10, dtype=dtype).cuda().use_kernels("fused")
