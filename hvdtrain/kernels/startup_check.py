"""The comparison with plain torch that the fused kernels must pass before they are used."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hvdtrain.kernels import passes, reference
from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.inputs import Neighbours
from hvdtrain.kernels.irreps import Degrees
from hvdtrain.kernels.layout import LayerLayout
from hvdtrain.runtime.precision import full_float32

TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-10}  # of the largest value in a result

# The trial's graph has a repeated pair, an atom's own image, and an atom whose only pair is beyond the cutoff.
_SPECIES = [1, 0, 1, 1, 0]
_PAIR_INDEX = [[0, 0, 2, 1, 0, 3, 2], [1, 2, 1, 1, 1, 0, 4]]
_LENGTHS = [0.31, 0.52, 0.77, 0.99, 0.43, 0.6, 1.2]
_ATOMS = len(_SPECIES)
_PAIRS = len(_LENGTHS)
# Small weights keep a deep network from growing, which would make it as sensitive to rounding as to faults.
_SPREADS = {"table": 0.3, "product": 0.1, "density": 0.05}


class _Result(NamedTuple):
    quantity: str  # as a message names it
    values: Tensor


@full_float32()
@torch.inference_mode(False)
@torch.enable_grad()
def check_against_reference(
    kernels: FusedKernels,
    coefficients: Mapping[Degrees, Tensor],
    device: torch.device | str = "cpu",
    training: bool = True,
) -> None:
    """Raise `KernelsUnavailable` unless the kernels agree with plain torch on a small random network of their shape.

    They are run as molecular dynamics runs them and, if `training`, also as a training step does.
    """
    # Tensors that were made in inference mode cannot take part in a gradient, but their copies can.
    trial = _Trial(kernels, {degrees: tensor.clone() for degrees, tensor in coefficients.items()}, device)
    expected = trial.plain(training)
    if training:
        expected = expected[:2] + expected  # the energies and the forces are compared for both runs

    def run_fused() -> list[_Result]:
        with torch.no_grad():
            results = trial.fused(training=False)
        return results + trial.fused(training=True) if training else results

    try:
        kernels.compile_ahead(run_fused)
        actual = run_fused()
        fused_values = [result.values.cpu() for result in actual]  # a GPU reports its errors late
    except Exception as failure:  # Triton has errors of many kinds
        raise KernelsUnavailable(f"They failed: {_both_ends(failure)}. Set `kernels: torch`.") from failure

    for fused, (quantity, plain) in zip(fused_values, expected, strict=True):
        error = (fused - plain.cpu()).abs().max().item() / max(plain.abs().max().item(), 1e-20)
        if not error <= TOLERANCES[kernels.dtype]:  # a NaN fails too
            raise KernelsUnavailable(
                f"Their {quantity} differ from plain torch's by {error:.1e}. Set `kernels: torch`, or on a CPU set CC "
                "to another C compiler."
            )


def _both_ends(failure: Exception) -> str:
    """Return an error's text without its middle. CUDA names the cause first, and Triton's compiler last."""
    text = " ".join(str(failure).split()).rstrip(".")
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


class _Trial:
    """Random inputs and weights for the kernels' layout, which can be run both ways."""

    def __init__(
        self, kernels: FusedKernels, coefficients: Mapping[Degrees, Tensor], device: torch.device | str
    ) -> None:
        self._kernels = kernels
        self._coefficients = coefficients
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        layers = kernels.layout.layers

        directions = torch.nn.functional.normalize(self._random(_PAIRS, 3))
        self._neighbours = Neighbours(
            vectors=directions * torch.tensor(_LENGTHS, device=device)[:, None],
            pair_index=torch.tensor(_PAIR_INDEX, device=device),
            species=torch.tensor(_SPECIES, device=device),
        )
        read_width = sum(layer.read_width for layer in layers)
        self._embedded = self._random(_ATOMS, layers[0].source_widths[0]).requires_grad_()
        self._readout = self._random(read_width).requires_grad_()
        self._loss_derivatives = [self._random(_ATOMS, read_width), self._random(_PAIRS, 3)]
        self._tables = [self._random_table(layer) for layer in layers]
        self._weights = [self._random_weights(layer) for layer in layers]

    def _random(self, *shape: int, spread: float = 1.0) -> Tensor:
        values = spread * torch.randn(shape, generator=self._generator, dtype=self._kernels.dtype, device="cpu")
        return values.to(self._device)

    def _random_table(self, layer: LayerLayout) -> Tensor:
        knots = self._kernels.layout.knots
        table = self._random(knots + 4 if knots else 2 * _PAIRS, layer.radial_width, spread=_SPREADS["table"])
        if knots:
            table[knots:] = 0
        return table.requires_grad_()

    def _random_weights(self, layer: LayerLayout) -> dict[str, Tensor]:
        weights = {}
        for name, shape in layer.weight_shapes(species=2, atoms=_ATOMS, pairs=_PAIRS).items():
            is_by_species = len(shape) == 3  # the kernels do not scale such matrices
            spread = 0.5 / shape[1] ** 0.5 if is_by_species else _SPREADS.get(name, 1.0)
            weights[name] = self._random(*shape, spread=spread).requires_grad_()
        return weights

    def plain(self, training: bool) -> list[_Result]:
        layout = self._kernels.layout
        vectors = self._neighbours.vectors.clone().requires_grad_()
        lengths = vectors.norm(dim=1)
        weights = []
        for layer_weights, table in zip(self._weights, self._tables, strict=True):
            by_pair = {"table": reference.read_table(layout, table, lengths)}
            if "density" in layer_weights:
                by_pair["density"] = reference.read_by_pair(layer_weights["density"], lengths)
            weights.append(layer_weights | by_pair)
        neighbours = self._neighbours._replace(vectors=vectors)
        scalars = reference.propagate(layout, self._coefficients, self._embedded, neighbours, weights)
        (pair_gradients,) = torch.autograd.grad((scalars @ self._readout).sum(), vectors, create_graph=training)
        return self._results(scalars, pair_gradients, training)

    def fused(self, training: bool) -> list[_Result]:
        weights = [others | {"table": table} for others, table in zip(self._weights, self._tables, strict=True)]
        outputs = passes.propagate(self._kernels, self._embedded, self._neighbours, weights, self._readout)
        return self._results(*outputs, training)

    def _results(self, scalars: Tensor, pair_gradients: Tensor, training: bool) -> list[_Result]:
        """Return the two outputs and, in training, the gradients of a random loss on them."""
        results = [_Result("energies", scalars), _Result("forces", pair_gradients)]
        if not training:
            return results
        leaves = [*self._tables, self._embedded, self._readout]
        for layer_weights in self._weights:
            leaves += layer_weights.values()
        outputs = [scalars, pair_gradients]
        gradients = list(torch.autograd.grad(outputs, leaves, self._loss_derivatives, materialize_grads=True))
        knots = self._kernels.layout.knots
        if knots:  # a spline's last rows are fixed at zero
            for number in range(len(self._tables)):
                gradients[number] = gradients[number][:knots]
        return results + [_Result("gradients", gradient) for gradient in gradients]
