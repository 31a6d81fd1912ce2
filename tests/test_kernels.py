"""The kernels against e3nn, finite differences and plain torch; and how they are built and chosen."""

import ctypes
import logging
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hvdtrain.kernels import build, c_kernels, triton_kernels
from hvdtrain.kernels.harmonics import clebsch_gordan, spherical_harmonics
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.reference import ReferenceKernels
from hvdtrain.kernels.selection import check_against_reference, examples, select_kernels, three_phases
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import FileLock

LAYOUT = Layout.plan(layers=3, l_max=2, parity=True, channels=4, radial_basis=8)
TINY = Layout.plan(layers=1, l_max=0, parity=False, channels=2, radial_basis=2)
DOUBLE = torch.zeros((), dtype=torch.float64)
ANSWER = "int answer(void) { return 42; }"


def coefficients_of(layout):
    return {degrees: torch.tensor(clebsch_gordan(degrees)) for degrees in layout.degrees}


@pytest.fixture(scope="module")
def o3():
    with torch.serialization.safe_globals([slice]):  # e3nn 0.4.4 unpickles its constants on import
        from e3nn import o3
    return o3


@pytest.fixture(scope="module")
def kernels():
    """Built directly, so that these tests do not lean on the start-up check."""
    return c_kernels.CKernels(LAYOUT, coefficients_of(LAYOUT), torch.float64)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def use_compiler(script, tmp_path, monkeypatch):
    path = tmp_path / "compiler.sh"
    path.write_text(script)
    monkeypatch.setenv("CC", f"sh {path}")


def test_harmonics_match_e3nn(o3):
    vectors = torch.randn(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = o3.spherical_harmonics([0, 1, 2, 3], vectors, normalize=True, normalization="component")
    units = vectors / vectors.norm(dim=1, keepdim=True)
    torch.testing.assert_close(torch.stack(spherical_harmonics(*units.T, 3), 1), expected, rtol=0, atol=1e-13)


def test_coefficients_are_e3nns_with_a_fixed_sign_and_no_rotation_changes_them(o3):
    triples = Layout.plan(layers=5, l_max=3, parity=True, channels=1, radial_basis=1).degrees
    assert (3, 3, 3) in triples
    for degrees in triples:
        expected = o3.wigner_3j(*degrees, dtype=torch.float64).numpy() * np.sqrt(2 * degrees[2] + 1)
        actual = clebsch_gordan(degrees)
        np.testing.assert_allclose(actual * np.sign((actual * expected).sum()), expected, atol=1e-13)
        assert actual.ravel()[actual.ravel() != 0][0] > 0
        turned = np.einsum("ijk,ia,jb,kc->abc", actual, *map(rotation_of_harmonics, degrees))
        np.testing.assert_allclose(turned, actual, atol=1e-12)


def rotation_of_harmonics(degree):
    random = np.random.RandomState(0)
    rotation, points = np.linalg.qr(random.normal(size=(3, 3))).Q, random.normal(size=(3, 40))
    points /= np.linalg.norm(points, axis=0)
    before, after = (
        np.stack(spherical_harmonics(*side, degree)[degree**2 :], axis=1)
        for side in (points, np.linalg.det(rotation) * rotation @ points)
    )
    return np.linalg.lstsq(before, after, rcond=None)[0]


def test_paths_that_cannot_reach_the_energy_are_left_out():
    layers = Layout.plan(layers=4, l_max=1, parity=True, channels=1, radial_basis=1).layers
    targets = [" ".join(map(str, layer.targets)) for layer in layers]
    assert targets == ["0e 1o", "0e 1e 1o", "0e 1o", "0e"]


@pytest.mark.parametrize("kind", ["reference", "fused"])
def test_the_convolution_matches_e3nns_tensor_product(o3, kernels, kind):
    generator = torch.Generator().manual_seed(0)
    layer, channels, atoms, pairs = LAYOUT.layers[1], LAYOUT.channels, 6, 40

    def random(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    index = torch.randint(atoms, (2, pairs), generator=generator)
    vectors, weights = random(pairs, 3), random(pairs, len(layer.paths), channels)
    features = [random(atoms, source.components, channels) for source in layer.sources]

    torch.set_default_dtype(torch.float64)  # e3nn rounds its coefficients to the default
    try:
        product = o3.TensorProduct(
            "+".join(f"{channels}x{source}" for source in layer.sources),
            o3.Irreps.spherical_harmonics(2),
            "+".join(f"{channels}x{path.target}" for path in layer.paths),
            [(layer.sources.index(p.source), p.harmonic, n, "uvu", True) for n, p in enumerate(layer.paths)],
            shared_weights=False,
        )
    finally:
        torch.set_default_dtype(torch.float32)
    coefficients = coefficients_of(LAYOUT)
    signs = [(o3.wigner_3j(*p.degrees) * coefficients[p.degrees]).sum().sign() for p in layer.paths]
    their_weights = (weights * torch.stack(signs)[:, None]).flatten(1)
    their_features = torch.cat([block.mT.flatten(1) for block in features], dim=1)
    expected = torch.zeros(atoms, product.irreps_out.dim, dtype=torch.float64)
    for (receiver, sender), direction in [(index, vectors), (index.flip(0), -vectors)]:
        harmonics = o3.spherical_harmonics([0, 1, 2], direction, normalize=True, normalization="component")
        expected.index_add_(0, receiver, product(their_features[sender], harmonics, their_weights))

    chosen = kernels if kind == "fused" else ReferenceKernels(LAYOUT)
    blocks = [block.flatten(0, 1) for block in features]
    sums = chosen.convolve(layer, coefficients, index, chosen.expand(vectors)[1], weights.flatten(1), blocks)
    actual = torch.cat([block.unflatten(0, (atoms, -1)).mT.flatten(1) for block in sums], dim=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_derivatives_match_finite_differences(kernels, check):
    torch.manual_seed(0)
    for example in examples(LAYOUT, coefficients_of(LAYOUT), torch.float64):
        check(lambda *inputs, run=example.run: run(kernels, inputs), example.inputs, fast_mode=True)


def test_the_product_matches_numpy_across_tiles_blocks_and_strides(kernels):
    random = np.random.RandomState(0)
    for _ in range(60):
        rows, depth, columns = random.randint(220), random.randint(300), 4 * random.randint(1, 12)
        left = random.randn(depth, rows).T if random.rand() < 0.5 else random.randn(rows, depth)
        right = random.randn(columns, depth).T if random.rand() < 0.5 else random.randn(depth, columns)
        actual = kernels.product(torch.from_numpy(left), torch.from_numpy(right), even_if_slower=True)
        np.testing.assert_allclose(actual, left @ right, rtol=0, atol=1e-12)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_number_of_threads_changes_no_bit(kernels, threads, monkeypatch):
    def results(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        cases = examples(LAYOUT, coefficients_of(LAYOUT), torch.float64)
        return [result for example in cases for result in three_phases(kernels, example)]

    monkeypatch.setattr(c_kernels, "VALUES_PER_THREAD", 1)
    torch.testing.assert_close(results(threads), results(1), rtol=0, atol=0)


def test_float32_silu_is_accurate_and_keeps_a_nan():
    kernels = c_kernels.CKernels(TINY, coefficients_of(TINY), torch.float32)
    values = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e6, 1e30, torch.nan])])
    expected = torch.nn.functional.silu(values.double())
    torch.testing.assert_close(kernels.silu(values).double(), expected, rtol=5e-7, atol=1e-25, equal_nan=True)


def test_tensors_of_another_dtype_never_reach_c(kernels):
    with pytest.raises(RuntimeError, match="Call use_kernels again"):
        kernels.silu(torch.ones(3, dtype=torch.float32))


def test_kernels_can_be_sent_to_another_process(kernels):
    values = torch.linspace(-2, 2, 9, dtype=torch.float64)
    assert torch.equal(pickle.loads(pickle.dumps(kernels)).silu(values), kernels.silu(values))


def test_choosing_kernels_leaves_the_random_state_alone_and_works_without_gradients():
    state = torch.get_rng_state()
    with torch.inference_mode():
        chosen = select_kernels("auto", TINY, coefficients_of(TINY), DOUBLE)
    assert isinstance(chosen, c_kernels.CKernels)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("phase", ["backward", "double_backward"])
def test_the_start_up_check_runs_the_kernels_that_leave_out_the_geometry(phase):
    fused = c_kernels.CKernels(TINY, coefficients_of(TINY), torch.float64)
    real = getattr(fused._library, name := f"convolve0_{phase}_without_geometry")
    setattr(fused._library, name, lambda atoms, pairs, *rest: real(atoms, ctypes.c_int64(pairs.value - 1), *rest))
    with pytest.raises(build.KernelsUnavailable, match="convolution differs"):
        check_against_reference(fused, coefficients_of(TINY))


def test_the_start_up_check_runs_with_constant_weights_as_md_does():
    class WrongInMd(c_kernels.CKernels):
        def product(self, left, right, even_if_slower=False):
            return left @ right * (1 if right.requires_grad else 2)

    with pytest.raises(build.KernelsUnavailable, match="product differs"):
        check_against_reference(WrongInMd(TINY, coefficients_of(TINY), torch.float64), coefficients_of(TINY))


def test_a_long_error_keeps_the_cause_that_it_starts_with():
    class Failing(c_kernels.CKernels):
        def silu(self, values):
            raise RuntimeError("CUDA error: no kernel image is available\n" + "General advice. " * 100)

    with pytest.raises(build.KernelsUnavailable, match="no kernel image"):
        check_against_reference(Failing(TINY, coefficients_of(TINY), torch.float64), coefficients_of(TINY))


def test_tritons_cache_is_locked_for_each_launch_that_may_compile(tmp_path, monkeypatch):
    locked = []

    def launch(*arguments, num_warps):
        other = FileLock(tmp_path / "hvdtrain.lock")
        locked.append(not other.acquire(wait=0))
        other.release()

    module = SimpleNamespace(silu_forward={(1,): launch})
    monkeypatch.setattr(triton_kernels, "load_module", lambda source: module)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fused, values = triton_kernels.TritonKernels(TINY, coefficients_of(TINY), torch.float32), torch.ones(9)
    for first in (0, 0, 1, 1):  # Triton compiles again for an array that is not aligned
        fused.silu(values[first:])
    assert locked == [True, False, True, False]


def start_loader():
    code = f"from hvdtrain.kernels.build import load_library; print(load_library({ANSWER!r}).answer())"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def test_racing_processes_compile_once(empty_cache, tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    use_compiler(f'sleep 0.5; cc "$@" && echo built >> {calls}', tmp_path, monkeypatch)
    loaders = [start_loader() for _ in range(4)]
    assert [loader.communicate(timeout=60)[0] for loader in loaders] == ["42\n"] * 4
    assert calls.read_text() == "built\n"


def test_a_damaged_library_is_rebuilt(empty_cache):
    assert start_loader().communicate(timeout=60)[0] == "42\n"
    (library,) = empty_cache.glob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert start_loader().communicate(timeout=60)[0] == "42\n"


def test_each_source_and_processor_gets_its_own_library(empty_cache, monkeypatch):
    assert build.load_library(ANSWER).answer() == 42
    assert build.load_library(ANSWER.replace("42", "43")).answer() == 43
    monkeypatch.setattr(build, "cpu_type", lambda: "another processor")
    build.load_library(ANSWER)
    assert len(list(empty_cache.glob("*.so"))) == 3


def test_a_cached_library_needs_no_compiler(empty_cache, tmp_path, monkeypatch):
    use_compiler('cc "$@"', tmp_path, monkeypatch)
    build.load_library(ANSWER)
    use_compiler("exit 1", tmp_path, monkeypatch)
    assert build.load_library(ANSWER).answer() == 42


def test_a_compiler_without_openmp_gives_kernels_that_say_so(empty_cache, tmp_path, monkeypatch):
    use_compiler('case " $* " in *" -fopenmp "*) exit 1;; esac; cc "$@"', tmp_path, monkeypatch)
    assert "on one thread" in select_kernels("fused", TINY, coefficients_of(TINY), DOUBLE).description


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no compiler", "cannot be run. Install gcc or clang"),
        ("failing compiler", "error: out of luck"),
        ("wrong results", "SiLU differs from plain torch"),
        ("unusable cache", "Set HVDTRAIN_CACHE"),
        ("other device", "on meta. Set `kernels: torch`"),
    ],
)
def test_the_fallback_is_announced_or_refused(fault, message, empty_cache, tmp_path, monkeypatch, caplog):
    if fault == "no compiler":
        monkeypatch.setenv("CC", str(tmp_path / "missing"))
    elif fault == "failing compiler":
        use_compiler("echo 'error: out of luck' >&2; exit 1", tmp_path, monkeypatch)
    elif fault == "wrong results":
        source = c_kernels.library_source
        monkeypatch.setattr(c_kernels, "library_source", lambda *a: source(*a).replace("(1 + expo", "(2 + expo"))
    elif fault == "unusable cache":
        empty_cache.parent.write_text("a file in the folder's place")
    arguments = TINY, coefficients_of(TINY), DOUBLE.to("meta" if fault == "other device" else "cpu")

    with caplog.at_level(logging.WARNING):
        assert type(select_kernels("torch", *arguments)) is ReferenceKernels
        assert not caplog.records
        assert select_kernels("auto", *arguments).description.startswith("plain torch")
    (warning,) = caplog.messages
    assert message in warning
    with pytest.raises(InputError, match=message):
        select_kernels("fused", *arguments)
