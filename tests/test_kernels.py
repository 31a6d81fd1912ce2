"""The kernels against e3nn, finite differences and plain torch; and their check at start-up."""

import ctypes
import pickle
import shlex
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from hvdtrain.kernels import passes, reference
from hvdtrain.kernels.__main__ import main as print_kernels
from hvdtrain.kernels.blocks.base import ReferenceInputs
from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.choosing import select_kernels
from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.harmonics import clebsch_gordan, spherical_harmonics
from hvdtrain.kernels.inputs import Neighbours
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.startup_check import check_against_reference
from hvdtrain.kernels.triton import kernels as triton_kernels
from hvdtrain.runtime.files import FileLock

SPLINE = Layout.plan(layers=3, widths=[8, 4, 4], parity=True, knots=10)
BY_PAIR = Layout.plan(layers=3, widths=[3, 2], parity=False, knots=None)
TINY = Layout.plan(layers=1, widths=[2], parity=False, knots=None)
DOUBLE = torch.zeros((), dtype=torch.float64)


def coefficients_of(layout):
    return {degrees: torch.tensor(clebsch_gordan(degrees)) for degrees in layout.degrees}


@pytest.fixture(scope="module")
def o3():
    with torch.serialization.safe_globals([slice]):  # e3nn 0.4.4 unpickles its constants on import
        from e3nn import o3
    return o3


def kernels_of(layout, kernels_type=c_kernels.CKernels, dtype=torch.float64):
    """Built directly, so that these tests do not lean on the start-up check."""
    return kernels_type(layout, coefficients_of(layout), dtype)


@pytest.fixture(scope="module", params=[SPLINE, BY_PAIR], ids=["spline", "by pair"])
def kernels(request):
    return kernels_of(request.param)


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


def test_harmonics_match_e3nn(o3):
    vectors = torch.randn(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = o3.spherical_harmonics([0, 1, 2, 3], vectors, normalize=True, normalization="component")
    units = vectors / vectors.norm(dim=1, keepdim=True)
    torch.testing.assert_close(torch.stack(spherical_harmonics(*units.T, 3), 1), expected, rtol=0, atol=1e-13)


def test_coefficients_are_e3nns_with_a_fixed_sign_and_no_rotation_changes_them(o3):
    triples = Layout.plan(layers=5, widths=[1] * 4, parity=True, knots=None).degrees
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
    layers = Layout.plan(layers=4, widths=[1, 1], parity=True, knots=None).layers
    targets = [" ".join(map(str, layer.targets)) for layer in layers]
    assert targets == ["0e 1o", "0e 1e 1o", "0e 1o", "0e"]


def scipy_spline(table):
    knots = len(table) - 4
    return BSpline(np.arange(-3, knots + 5) / knots, table.detach().numpy(), 3)


def test_the_spline_and_its_two_derivatives_match_scipy():
    table = Case(SPLINE).tables[0].detach()[:, :1]
    lengths = torch.linspace(0, 0.99, 100, dtype=torch.float64, requires_grad=True)  # with every knot
    values = reference.read_table(SPLINE, table, lengths)[:, 0]
    for order in range(3):
        np.testing.assert_allclose(values.detach(), scipy_spline(table)(lengths.detach(), order)[:, 0], atol=1e-12)
        (values,) = torch.autograd.grad(values.sum(), lengths, create_graph=True)


def fused_messages(layer, neighbours, table, features):
    kernels, (vectors, index, species, _) = kernels_of(SPLINE), neighbours
    messages = {t: table.new_empty(len(species) * t.components, n) for t, n in layer.message_widths.items()}
    arrays = {"vector": vectors, "geometry": table.new_empty(len(vectors), 9), "table": table}
    arrays |= {f"sent_{source}": block for source, block in zip(layer.sources, features, strict=True)}
    arrays |= {f"message_{target}": block for target, block in messages.items()}
    geometry = kernels.program.geometry[Phase.VALUE]
    (convolution,) = kernels.program.layers[layer].steps[1].kernels[Phase.VALUE]
    kernels.run_rows(geometry, len(vectors), [arrays[name] for name, _ in geometry.arrays])
    pairs = kernels.index_pairs(index, len(species))
    kernels.convolve(convolution, len(species), pairs, [arrays[name] for name, _ in convolution.arrays])
    return list(messages.values())


@pytest.mark.parametrize("version", ["reference", "fused"])
def test_the_convolution_matches_e3nns_tensor_product_with_scipys_spline(o3, version):
    case, layer = Case(SPLINE), SPLINE.layers[1]
    (vectors, index, species, _), table = case.neighbours, case.tables[1].detach()
    atoms, lengths = len(species), vectors.norm(dim=1)
    weights = torch.from_numpy(scipy_spline(table)(lengths)) * (lengths < 1)[:, None]
    features = [case.random(atoms, source.components, layer.width(source)).detach() for source in layer.sources]

    torch.set_default_dtype(torch.float64)  # e3nn rounds its coefficients to the default
    try:
        product = o3.TensorProduct(
            "+".join(f"{layer.width(source)}x{source}" for source in layer.sources),
            o3.Irreps.spherical_harmonics(2),
            "+".join(f"{layer.width(path.source)}x{path.target}" for path in layer.paths),
            [(layer.sources.index(p.source), p.harmonic, n, "uvu", True) for n, p in enumerate(layer.paths)],
            shared_weights=False,
        )
    finally:
        torch.set_default_dtype(torch.float32)
    coefficients = coefficients_of(SPLINE)
    signs = [(o3.wigner_3j(*p.degrees) * coefficients[p.degrees]).sum().sign() for p in layer.paths]
    their_weights = weights * torch.stack(signs).repeat_interleave(torch.tensor(layer.path_widths(layer.paths)))
    their_features = torch.cat([block.mT.flatten(1) for block in features], dim=1)
    expected = torch.zeros(atoms, product.irreps_out.dim, dtype=torch.float64)
    for (receiver, sender), direction in [(index, vectors), (index.flip(0), -vectors)]:
        harmonics = o3.spherical_harmonics([0, 1, 2], direction, normalize=True, normalization="component")
        expected.index_add_(0, receiver, product(their_features[sender], harmonics, their_weights))

    blocks = [block.flatten(0, 1) for block in features]
    if version == "fused":
        sums = fused_messages(layer, case.neighbours, table, blocks)
    else:
        harmonics = torch.stack(spherical_harmonics(*(vectors.T / lengths), 2), 1)
        inputs = ReferenceInputs({"table": weights}, case.neighbours, harmonics, coefficients)
        sums = layer.blocks[1].reference(dict(zip(layer.sources, features, strict=True)), inputs)
        sums = [block.flatten(0, 1) for block in sums.values()]
    actual = torch.cat([block.unflatten(0, (atoms, -1)).mT.flatten(1) for block in sums], dim=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


@torch.no_grad()
def slope(function, tensor, direction, step=1e-6):
    tensor += step * direction
    above = function()
    tensor -= 2 * step * direction
    below = function()
    tensor += step * direction
    return ((above - below) / (2 * step)).item()


def test_the_pairs_gradients_match_finite_differences():
    case, kernels = Case(SPLINE), kernels_of(SPLINE)
    vectors, gradients = case.neighbours.vectors, case.run(kernels)[1]
    for direction in case.random(3, *vectors.shape):
        expected = slope(lambda: (case.run(kernels)[0] @ case.readout).sum(), vectors, direction)
        assert (gradients * direction).sum().item() == pytest.approx(expected, rel=1e-6)


def test_every_weights_gradient_matches_finite_differences(kernels):
    case = Case(kernels.layout)
    for leaf, gradient in zip(case.leaves, torch.autograd.grad(case.loss(kernels), case.leaves), strict=True):
        direction = case.random(*leaf.shape)
        expected = slope(lambda: case.loss(kernels), leaf, direction)
        assert abs(expected) > 1e-5 and (gradient * direction).sum().item() == pytest.approx(expected, 1e-5, 1e-7)


def test_a_pair_beyond_the_cutoff_is_the_same_as_none():
    case, kernels = Case(SPLINE), kernels_of(SPLINE)
    vectors, index, *_ = case.neighbours
    near = vectors.norm(dim=1) < 1
    scalars, gradients = case.run(kernels)
    expected = case.run(kernels, vectors=vectors[near], pair_index=index[:, near])
    assert not near.all() and not gradients[~near].any()
    torch.testing.assert_close((scalars, gradients[near]), expected, rtol=0, atol=1e-13)


def test_narrow_indices_are_widened_before_they_reach_c(kernels):
    case = Case(kernels.layout)
    narrow = {"pair_index": case.neighbours.pair_index.int(), "species": case.neighbours.species.int()}
    torch.testing.assert_close(case.run(kernels, **narrow), case.run(kernels), rtol=0, atol=0)


def test_a_second_backward_pass_is_refused_with_its_cure(kernels):
    loss = Case(kernels.layout).loss(kernels)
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


def test_one_launch_for_a_layers_products_gives_what_torchs_products_give(kernels, monkeypatch):
    def results(in_c):
        monkeypatch.setattr(kernels, "prefers_c_product", in_c)
        case = Case(kernels.layout, atoms=40)
        return [*torch.autograd.grad(case.loss(kernels), case.leaves), *case.run(kernels)]

    monkeypatch.setattr(c_kernels, "FEW_ATOMS", 0)
    torch.testing.assert_close(results(True), results(False), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_number_of_threads_changes_only_the_rounding_of_a_splines_gradient(kernels, threads, monkeypatch):
    def results(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        case = Case(kernels.layout)
        return [*torch.autograd.grad(case.loss(kernels), case.leaves), *case.run(kernels)]

    monkeypatch.setattr(c_kernels, "VALUES_PER_THREAD", 1)
    actual, expected, splines = results(threads), results(1), len(kernels.layout.layers) * bool(kernels.layout.knots)
    torch.testing.assert_close(actual[splines:], expected[splines:], rtol=0, atol=0)
    torch.testing.assert_close(actual[:splines], expected[:splines], rtol=1e-12, atol=1e-12)


def silu(kernels, values):
    arrays, kernel = {"before": values, "after": torch.empty_like(values)}, kernels.program.silu[Phase.VALUE]
    kernels.run_rows(kernel, len(values), [arrays[name] for name, _ in kernel.arrays])
    return arrays["after"]


def test_float32_silu_is_accurate_and_keeps_a_nan():
    values = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e6, 1e30, torch.nan])])
    actual, expected = silu(kernels_of(TINY, dtype=torch.float32), values), torch.nn.functional.silu(values.double())
    torch.testing.assert_close(actual.double(), expected, rtol=5e-7, atol=1e-25, equal_nan=True)


def test_tensors_of_another_dtype_never_reach_c():
    with pytest.raises(RuntimeError, match="Call use_kernels again"):
        Case(TINY).run(kernels_of(TINY, dtype=torch.float32))


def test_kernels_can_be_sent_to_another_process(kernels):
    case = Case(kernels.layout)
    torch.testing.assert_close(case.run(pickle.loads(pickle.dumps(kernels))), case.run(kernels), rtol=0, atol=0)


def test_choosing_kernels_leaves_the_random_state_alone_and_works_without_gradients():
    state = torch.get_rng_state()
    with torch.inference_mode():
        kernels, _ = select_kernels("auto", TINY, coefficients_of(TINY), DOUBLE)
    assert isinstance(kernels, c_kernels.CKernels)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("phase", "symptom"), list(zip(Phase, ["energies", "forces", "gradients", "gradients"], strict=True))
)
def test_the_start_up_check_finds_a_fault_in_each_phase(kernels, phase, symptom, monkeypatch):
    name = f"convolve1_{phase}"
    real = getattr(kernels._library, name)

    def without_the_first_pair(atoms, pairs, threads, index, arrays):
        length = ctypes.c_double.from_address(arrays[0])
        before, length.value = length.value, 2.0
        real(atoms, pairs, threads, index, arrays)
        length.value = before

    check_against_reference(kernels, coefficients_of(kernels.layout))
    monkeypatch.setattr(kernels._library, name, without_the_first_pair)
    with pytest.raises(KernelsUnavailable, match=f"{symptom} differ"):
        check_against_reference(kernels, coefficients_of(kernels.layout))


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


def test_a_layers_weights_keep_the_order_in_which_models_store_them():
    layer = Layout.plan(layers=2, widths=[4, 2], parity=False, knots=None, biases=True, norm=True).layers[1]
    assert list(layer.weight_shapes(species=3, atoms=5).items()) == [
        ("mix_in.0e", (4, 4)),
        ("mix_in.1o", (2, 2)),
        ("mix_out.0e", (6, 4)),
        ("self_connection.0e", (3, 4, 4)),
        ("bias_in", (5, 4)),
        ("bias_out", (5, 4)),
        ("norm", (5, 4)),
    ]


@pytest.mark.parametrize(
    ("language", "module", "loader", "kernels_type"),
    [
        ("c", c_kernels, "load_library", c_kernels.CKernels),
        ("triton", triton_kernels, "load_module", triton_kernels.TritonKernels),
    ],
)
def test_the_command_prints_the_source_that_is_loaded(language, module, loader, kernels_type, monkeypatch, capsys):
    load = Mock()
    monkeypatch.setattr(module, loader, load)
    kernels_of(SPLINE, kernels_type)
    (source,) = load.call_args.args
    command = [language, *shlex.split("--layers 3 --features 8 4 4 --parity --knots 10 --float64")]

    print_kernels(command)
    assert capsys.readouterr().out == source
    print_kernels([*command, "--kernel", "gate0_adjoint"])
    one_kernel = capsys.readouterr().out
    assert one_kernel in source and "gate0_adjoint" in one_kernel and "gate0_value" not in one_kernel


def test_the_command_lists_the_steps_and_their_arrays(capsys):
    print_kernels(["steps"])
    assert "mix_in0_value(input_0e:value, mix_in.0e:value, sent_0e:value)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kernel gate", "gate0_value"),
        ("--layers 0", "from 1 to"),
        ("--features 0", "positive"),
        ("--knots -1", "0 or"),
    ],
)
def test_the_command_refuses_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        print_kernels(["c", *options.split()])
    assert message in capsys.readouterr().err
