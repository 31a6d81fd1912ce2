"""Our own optimizers, against their papers' formulas in NumPy."""

import numpy as np
import pytest
import torch

from hvdtrain.config.loading import load_config
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training.optim import blocks, soap
from hvdtrain.training.optim.muon import orthogonalise
from hvdtrain.training.optim.update import Update

SHAPES = {
    "embedding": (3, 4),
    "wide": (4, 9),
    "also_wide": (4, 9),
    "tall": (7, 2),
    "cube": (2, 3, 5),
    "readout": (4, 1),
}


def update_of(model, **optimizer):
    config = {"output": "-", "data": {"train": "-"}, "optimizer": optimizer, "training": {"clip_norm": None}}
    return Update(model.named_parameters(), load_config(config), SingleProcess())


def newton_schulz(matrix):
    """The quintic acts on each singular value by itself."""
    left, values, right = np.linalg.svd(matrix / (np.linalg.norm(matrix) + 1e-9), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_muon_equals_nesterov_momentum_through_an_svd_and_adamw_for_the_rest():
    random, lr, decay = np.random.RandomState(0), 0.03, 0.2
    expected = {name: random.normal(size=shape) for name, shape in SHAPES.items()}
    model = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in expected.items()})
    update = update_of(model, name="muon", weight_decay=decay)
    means, squares = dict.fromkeys(SHAPES, 0.0), dict.fromkeys(SHAPES, 0.0)
    for step in range(1, 8):
        gradients = {name: random.normal(size=shape) for name, shape in SHAPES.items()}
        flat = update.weights.join({name: torch.tensor(value) for name, value in gradients.items()})
        update.apply(flat, float(flat.norm()), lr)
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            if name in ("embedding", "readout"):
                change = means[name] / (1 - 0.9**step) / (np.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8)
            else:
                matrix = (0.9 * means[name] + 0.1 * gradient).reshape(-1, gradient.shape[-1])
                change = 0.4 * np.sqrt(max(matrix.shape)) * newton_schulz(matrix).reshape(gradient.shape)
            expected[name] = expected[name] * (1 - lr * decay) - lr * change
    for name, value in expected.items():
        np.testing.assert_allclose(model[name].detach(), value, rtol=0, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("shape", [(3, 8, 20), (1, 20, 8)])
def test_muon_keeps_singular_vectors_and_evens_out_singular_values(shape):
    matrices = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(1e-3 * matrices) @ right.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert torch.allclose(inner, torch.diag_embed(values), atol=1e-10) and 0.65 < values.min() <= values.max() < 1.25


def soap_by_hand(weights, gradients, lr, decay, betas, refresh_every):
    """One tensor, with its momentum kept unrotated as in the paper."""
    (momentum, beta), axes = betas, range(weights.ndim)
    covariances, bases = [np.zeros((n, n)) for n in weights.shape], [np.eye(n) for n in weights.shape]
    mean = square = 0.0

    def rotate(values, matrices):
        for axis, matrix in enumerate(matrices):
            values = np.moveaxis(np.tensordot(values, matrix, (axis, 0)), -1, axis)
        return values

    for step, gradient in enumerate(gradients, start=1):
        for axis in axes:
            others = [other for other in axes if other != axis]
            covariances[axis] = beta * covariances[axis] + (1 - beta) * np.tensordot(
                gradient, gradient, (others, others)
            )
        mean = momentum * mean + (1 - momentum) * gradient
        square = beta * square + (1 - beta) * rotate(gradient, bases) ** 2
        adam = rotate(mean, bases) / (1 - momentum**step) / (np.sqrt(square / (1 - beta**step)) + 1e-8)
        weights = weights * (1 - lr * decay) - lr * rotate(adam.clip(-1, 1), [basis.T for basis in bases])
        if (step in (1, 2, 4, 8) and step < refresh_every) or step % refresh_every == 0:
            damped = (c + soap.DAMPING * np.trace(c) / len(c) * np.diag(np.linspace(1, 2, len(c))) for c in covariances)
            bases = [np.linalg.qr(matrix @ basis).Q for matrix, basis in zip(damped, bases, strict=True)]
    return weights


@pytest.mark.parametrize(("betas", "refresh_every"), [([0.95, 0.95], 10), ([0.8, 0.9], 3)])
def test_soap_equals_adam_in_each_tensors_eigenbases(betas, refresh_every):
    random, shapes = np.random.RandomState(0), SHAPES | {"long": (3, 160)}
    as_rotated = shapes | {"long": (3, 5, 32), "readout": (4,)}
    first = {name: random.normal(size=shape) for name, shape in shapes.items()}
    gradients = {name: random.normal(size=(45, *shape)) for name, shape in as_rotated.items()}
    model = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in first.items()})
    update = update_of(model, weight_decay=0.2, betas=betas, refresh_every=refresh_every)
    for step in range(45):
        flat = update.weights.join({name: torch.tensor(values[step]) for name, values in gradients.items()})
        update.apply(flat, float(flat.norm()), 0.03)
    for name, shape in as_rotated.items():
        expected = soap_by_hand(first[name].reshape(shape), gradients[name], 0.03, 0.2, betas, refresh_every)
        np.testing.assert_allclose(model[name].detach().reshape(shape), expected, rtol=0, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("largest_step", [1, None])
def test_soap_takes_no_long_step_when_rows_have_a_gradient_only_now_and_then(largest_step):
    """Such are the weights of an element that few frames have."""
    random = np.random.RandomState(0)
    model = torch.nn.ParameterDict({"by_element": torch.zeros(30, 16, dtype=torch.float64)})
    update = update_of(model, largest_step=largest_step)
    lengths = []
    for _ in range(12):
        gradient = np.zeros((30, 16))
        gradient[random.choice(30, 3, replace=False)] = random.normal(size=(3, 16)) * 10 ** random.uniform(-3, 0)
        before = model["by_element"].detach().clone()
        update.apply(torch.tensor(gradient).flatten(), float(np.linalg.norm(gradient)), 0.03)
        lengths.append((model["by_element"].detach() - before).square().mean().sqrt() / 0.03)
    assert max(lengths) <= 1 if largest_step else max(lengths) > 10


def test_soap_treats_each_block_of_a_large_tensor_on_its_own():
    random = np.random.RandomState(0)
    first, gradients = random.normal(size=(5, 100, 80)), random.normal(size=(5, 5, 100, 80))
    model = torch.nn.ParameterDict({"large": torch.tensor(first)})
    update = update_of(model)
    for gradient in torch.tensor(gradients):
        update.apply(gradient.flatten(), float(gradient.norm()), 0.03)
    for rows in (slice(0, 3), slice(3, 5)):
        expected = soap_by_hand(first[rows], gradients[:, rows], 0.03, 0, [0.95, 0.95], 10)
        np.testing.assert_allclose(model["large"].detach()[rows], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("ranks", [1, 2, 3, 16, 100])
def test_every_block_has_one_owner_and_the_shares_are_even(ranks):
    alike = blocks.cut(64 * 40 * 32, (64, 40, 32), largest=40 * 32)
    shared = blocks.Blocks(alike, ranks, lambda length: 0)
    (stack,) = shared.stacks
    assert sum(stack.blocks_by_rank) == len(alike) == 64
    assert max(stack.blocks_by_rank) - min(stack.blocks_by_rank) <= 1
    assert shared.sizes_by_rank == [count * 40 * 32 for count in stack.blocks_by_rank]
