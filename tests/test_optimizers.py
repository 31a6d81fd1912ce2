"""Our own optimizers, against their papers' formulas in NumPy."""

import numpy as np
import pytest
import torch

from hvdtrain.config.schema import OptimizerConfig
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training.optim import soap
from hvdtrain.training.optim.muon import orthogonalise
from hvdtrain.training.optim.update import build_optimizer
from hvdtrain.training.optim.weights import FlatWeights

SHAPES = {
    "embedding": (3, 4),
    "wide": (4, 9),
    "also_wide": (4, 9),
    "tall": (7, 2),
    "cube": (2, 3, 5),
    "readout": (4, 1),
}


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
    weights = FlatWeights(model.named_parameters())
    optimizer = build_optimizer(OptimizerConfig(name="muon", lr=lr, weight_decay=decay), weights, SingleProcess())
    means, squares = dict.fromkeys(SHAPES, 0.0), dict.fromkeys(SHAPES, 0.0)
    for step in range(1, 8):
        gradients = {name: random.normal(size=shape) for name, shape in SHAPES.items()}
        flat = weights.join({name: torch.tensor(value) for name, value in gradients.items()})
        optimizer.step(flat, 0.03)
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            if name in ("embedding", "readout"):
                update = means[name] / (1 - 0.9**step) / (np.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8)
            else:
                matrix = (0.9 * means[name] + 0.1 * gradient).reshape(-1, gradient.shape[-1])
                update = 0.4 * np.sqrt(max(matrix.shape)) * newton_schulz(matrix).reshape(gradient.shape)
            expected[name] = expected[name] * (1 - lr * decay) - lr * update
    for name, value in expected.items():
        np.testing.assert_allclose(model[name].detach(), value, rtol=0, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("shape", [(3, 8, 20), (1, 20, 8)])
def test_muon_keeps_singular_vectors_and_evens_out_singular_values(shape):
    matrices = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(1e-3 * matrices) @ right.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert torch.allclose(inner, torch.diag_embed(values), atol=1e-10) and 0.65 < values.min() <= values.max() < 1.25


def soap_by_hand(weights, gradients, lr, decay):
    """One tensor, with its momentum kept unrotated as in the paper."""
    beta, axes = soap.MOMENTUM, range(weights.ndim)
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
        mean = beta * mean + (1 - beta) * gradient
        square = beta * square + (1 - beta) * rotate(gradient, bases) ** 2
        adam = rotate(mean, bases) / (1 - beta**step) / (np.sqrt(square / (1 - beta**step)) + 1e-8)
        weights = weights * (1 - lr * decay) - lr * rotate(adam, [basis.T for basis in bases])
        if step in (1, 2, 4, 8) or step % soap.STEPS_PER_REFRESH == 0:
            damped = (c + soap.DAMPING * np.trace(c) / len(c) * np.diag(np.linspace(1, 2, len(c))) for c in covariances)
            bases = [np.linalg.qr(matrix @ basis).Q for matrix, basis in zip(damped, bases, strict=True)]
    return weights


def test_soap_equals_adam_in_each_tensors_eigenbases():
    random, shapes = np.random.RandomState(0), SHAPES | {"long": (3, 160)}
    as_rotated = shapes | {"long": (3, 5, 32), "readout": (4,)}
    first = {name: random.normal(size=shape) for name, shape in shapes.items()}
    gradients = {name: random.normal(size=(45, *shape)) for name, shape in as_rotated.items()}
    model = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in first.items()})
    weights = FlatWeights(model.named_parameters())
    optimizer = build_optimizer(OptimizerConfig(name="soap", lr=0.03, weight_decay=0.2), weights, SingleProcess())
    for step in range(45):
        flat = weights.join({name: torch.tensor(values[step]) for name, values in gradients.items()})
        optimizer.step(flat, 0.03)
    for name, shape in as_rotated.items():
        expected = soap_by_hand(first[name].reshape(shape), gradients[name], 0.03, 0.2)
        np.testing.assert_allclose(model[name].detach().reshape(shape), expected, rtol=0, atol=1e-8, err_msg=name)
