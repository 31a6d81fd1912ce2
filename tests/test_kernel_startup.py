"""Choosing the kernels, checking them at start-up, and Triton's lock."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.choosing import select_kernels
from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.startup_check import check_against_reference
from hvdtrain.kernels.triton import kernels as triton_kernels
from hvdtrain.runtime.files import FileLock
from tests.kernel_cases import DOUBLE, TINY, coefficients_of, kernels_of, on_both_layouts, silu


def test_choosing_kernels_leaves_the_random_state_alone_and_works_without_gradients():
    state = torch.get_rng_state()
    with torch.inference_mode():
        kernels, _ = select_kernels("auto", TINY, coefficients_of(TINY), DOUBLE)
    assert isinstance(kernels, c_kernels.CKernels)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("phase", "symptom"), list(zip(Phase, ["energies", "forces", "gradients", "gradients"], strict=True))
)
@on_both_layouts
def test_the_start_up_check_finds_a_fault_in_each_phase(layout, phase, symptom, monkeypatch):
    kernels = kernels_of(layout)
    name = f"convolve1_{phase}"
    real = getattr(kernels._library, name)

    def without_the_first_pair(atoms, pairs, threads, index, arrays):
        length = ctypes.c_double.from_address(arrays[0])
        before, length.value = length.value, 2.0
        real(atoms, pairs, threads, index, arrays)
        length.value = before

    check_against_reference(kernels, coefficients_of(layout))
    monkeypatch.setattr(kernels._library, name, without_the_first_pair)
    with pytest.raises(KernelsUnavailable, match=f"{symptom} differ"):
        check_against_reference(kernels, coefficients_of(layout))


def test_the_start_up_check_also_runs_without_gradients_as_md_does():
    class WrongInMd(c_kernels.CKernels):
        def mix(self, kernel, atoms, arrays):
            super().mix(kernel, atoms, arrays)
            if arrays[2]._base is None:  # in training it is half of a stack
                arrays[2].mul_(2)

    with pytest.raises(KernelsUnavailable, match="energies differ"):
        check_against_reference(kernels_of(TINY, WrongInMd), coefficients_of(TINY))


def test_a_long_error_keeps_the_cause_that_it_starts_with():
    class Failing(c_kernels.CKernels):
        def run_rows(self, *arguments):
            raise RuntimeError("CUDA error: no kernel image is available\n" + "General advice. " * 100)

    with pytest.raises(KernelsUnavailable, match="no kernel image"):
        check_against_reference(kernels_of(TINY, Failing), coefficients_of(TINY))


def test_tritons_cache_is_locked_for_each_launch_that_may_compile(tmp_path, monkeypatch):
    locked = []

    def launch(*arguments, num_warps):
        other = FileLock(tmp_path / "hvdtrain.lock")
        locked.append(not other.acquire(wait=0))
        other.release()

    module = SimpleNamespace(silu_value={(1,): launch})
    monkeypatch.setattr(triton_kernels, "load_module", lambda source: module)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fused, values = kernels_of(TINY, triton_kernels.TritonKernels, torch.float32), torch.ones(9)
    for first in (0, 0, 1, 1):  # Triton compiles again for an array that is not aligned
        silu(fused, values[first:])
    assert locked == [True, False, True, False]
