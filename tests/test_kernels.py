"""What the kernels compute, against e3nn, SciPy and finite differences."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from hvdtrain.kernels import reference
from hvdtrain.kernels.blocks.base import ReferenceInputs
from hvdtrain.kernels.harmonics import clebsch_gordan, spherical_harmonics
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase
from tests.kernel_cases import SPLINE, Case, coefficients_of, kernels_of, on_both_layouts


@pytest.fixture(scope="module")
def o3():
    with torch.serialization.safe_globals([slice]):  # e3nn 0.4.4 unpickles its constants on import
        from e3nn import o3
    return o3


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


@on_both_layouts
def test_every_weights_gradient_matches_finite_differences(layout):
    kernels = kernels_of(layout)
    case = Case(layout)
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
