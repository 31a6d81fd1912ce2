"""Calling the C kernels: their products, threads, dtypes and refusals."""

import pickle

import numpy as np
import pytest
import torch

from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.fused import FusedKernels
from tests.kernel_cases import SPLINE, TINY, Case, kernels_of, on_both_layouts, silu


@on_both_layouts
def test_narrow_indices_are_widened_before_they_reach_c(layout):
    kernels = kernels_of(layout)
    case = Case(layout)
    narrow = {"pair_index": case.neighbours.pair_index.int(), "species": case.neighbours.species.int()}
    torch.testing.assert_close(case.run(kernels, **narrow), case.run(kernels), rtol=0, atol=0)


@on_both_layouts
def test_a_second_backward_pass_is_refused_with_its_cure(layout):
    kernels = kernels_of(layout)
    loss = Case(layout).loss(kernels)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="kernels: torch"):
        loss.backward()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_c_product_matches_numpy_across_tiles_blocks_and_strides(threads, monkeypatch):
    kernels, random = kernels_of(SPLINE), np.random.RandomState(0)
    kernels.prefers_c_product = True
    monkeypatch.setattr(c_kernels, "SMALLEST_C_PRODUCT", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.delattr(FusedKernels, "product")  # so that torch's cannot stand in
    for _ in range(40):
        rows, depth, columns = random.randint(220), random.randint(1, 300), 4 * random.randint(1, 12)
        left = random.randn(depth, rows).T if random.rand() < 0.5 else random.randn(rows, depth)
        right = random.randn(columns, depth).T if random.rand() < 0.5 else random.randn(depth, columns)
        padded = torch.full((rows + 1, columns), torch.nan, dtype=torch.float64)
        kernels.product(torch.from_numpy(left), torch.from_numpy(right), 0.3, padded[:rows])
        np.testing.assert_allclose(padded[:rows], 0.3 * left @ right, rtol=0, atol=1e-12)
        assert padded[rows].isnan().all()


@on_both_layouts
def test_one_launch_for_a_layers_products_gives_what_torchs_products_give(layout, monkeypatch):
    kernels = kernels_of(layout)

    def results(in_c):
        monkeypatch.setattr(kernels, "prefers_c_product", in_c)
        case = Case(layout, atoms=40)
        return [*torch.autograd.grad(case.loss(kernels), case.leaves), *case.run(kernels)]

    monkeypatch.setattr(c_kernels, "FEW_ATOMS", 0)
    torch.testing.assert_close(results(True), results(False), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("threads", [2, 3, 7])
@on_both_layouts
def test_the_number_of_threads_changes_only_the_rounding_of_a_splines_gradient(layout, threads, monkeypatch):
    kernels = kernels_of(layout)

    def results(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        case = Case(layout)
        return [*torch.autograd.grad(case.loss(kernels), case.leaves), *case.run(kernels)]

    monkeypatch.setattr(c_kernels, "VALUES_PER_THREAD", 1)
    actual, expected, splines = results(threads), results(1), len(layout.layers) * bool(layout.knots)
    torch.testing.assert_close(actual[splines:], expected[splines:], rtol=0, atol=0)
    torch.testing.assert_close(actual[:splines], expected[:splines], rtol=1e-12, atol=1e-12)


def test_float32_silu_is_accurate_and_keeps_a_nan():
    values = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e6, 1e30, torch.nan])])
    actual, expected = silu(kernels_of(TINY, dtype=torch.float32), values), torch.nn.functional.silu(values.double())
    torch.testing.assert_close(actual.double(), expected, rtol=5e-7, atol=1e-25, equal_nan=True)


def test_tensors_of_another_dtype_never_reach_c():
    with pytest.raises(RuntimeError, match="Call use_kernels again"):
        Case(TINY).run(kernels_of(TINY, dtype=torch.float32))


@on_both_layouts
def test_kernels_can_be_sent_to_another_process(layout):
    kernels = kernels_of(layout)
    case = Case(layout)
    torch.testing.assert_close(case.run(pickle.loads(pickle.dumps(kernels))), case.run(kernels), rtol=0, atol=0)
