"""No operation of a step or a force call is one that torch compiles at run time on CUDA, which needs NVRTC."""

import re

import pytest
from ase.build import bulk
from torch.utils._python_dispatch import TorchDispatchMode

import hvdtrain
from tests import samples

# What torch's jiterator compiles for real numbers: the product in ATen/native/cuda/ReduceSumProdKernel.cu, and the
# functions that ATen/native/cuda/Math.cuh and ATen/native/Math.h hold as source text.
COMPILED_AT_RUN_TIME = re.compile(
    r"(prod|gcd|lcm|[dl]i?gamma|polygamma|exp2|erfc|erfinv|i0|sinc|kaiser_window|special_\w+)_?"
)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        ({"kernels": "fused"}, "soap"),
        ({"kernels": "torch"}, "muon"),
        ({"name": "mace", "kernels": "torch", "options": {"max_ell": 1}}, "adam"),
    ],
)
def test_training_and_a_force_call_inside_the_core(sample_data, tmp_path, model, optimizer):
    sections = {"model": model | {"zbl": True}, "optimizer": {"name": optimizer}, "training": {"epochs": 2}}
    config = samples.config(sample_data, tmp_path, data={"train": f"{sample_data}/seven.xyz"}, **sections)
    config["data"] |= {"validation": 0, "test": []}
    with Operations() as operations:
        saved = hvdtrain.train(config).model
        hvdtrain.Calculator(saved, "cpu", model["kernels"]).get_stresses(bulk("Cu", a=2.0))
    assert {"tanh", "tanh_backward", "lerp_"} <= operations.names  # the core, its gradient and the update were seen
    assert not list(filter(COMPILED_AT_RUN_TIME.fullmatch, operations.names))
