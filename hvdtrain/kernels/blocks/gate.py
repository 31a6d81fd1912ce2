"""NequIP's nonlinearity, with the RMS norm that some networks apply before it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hvdtrain.kernels.blocks.base import Block, Counts, Features, ReferenceInputs, Shapes, StepSettings, Tensors
from hvdtrain.kernels.expressions import Expression, Value, silu
from hvdtrain.kernels.formulas import Values
from hvdtrain.kernels.irreps import SCALAR, Irrep
from hvdtrain.kernels.kernel_types import Kernel, Place, Row, TorchKernel
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.steps import Argument, FormulaStep, PlacedFormula, Step

# These keep unit variance through the gate. They are part of the model format, and have the digits of
# e3nn's sampled estimates so that weights carry over from models built on it.
SILU_GAIN = 1.6791767923989418
TANH_GAIN = 1.5937334472592695
NORM_EPSILON = 1e-12


@dataclass(frozen=True)
class Gate(Block):
    """Activates the scalars, and scales each channel of a higher degree by an activated scalar, its gate.

    The source's even scalars hold the result's scalars and then the gates of each irrep of a higher degree. With
    `norm`, the source is first divided by its root mean square and multiplied by a weight for each atom and channel.
    The mean square is the mean over the irreps of each one's sum of squares, divided by (2l + 1)².
    """

    gain: float
    norm: bool = False

    def weight_shapes(self, counts: Counts) -> Shapes:
        if not self.norm:
            return {}
        return {"norm": (counts.atoms, sum(self.source.widths.values()))}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        if self.norm:
            source = _normalised(source, inputs.weights["norm"])
        gated = [irrep for irrep in self.result.irreps if irrep.degree > 0]
        widths = [self.result.widths[irrep] for irrep in [SCALAR, *gated]]
        scalars, *gates = (self.gain * torch.nn.functional.silu(source[SCALAR])).split(widths, dim=2)
        result = {}
        for irrep in self.result.irreps:
            if irrep == SCALAR:
                result[irrep] = scalars
            elif irrep.degree == 0:
                result[irrep] = TANH_GAIN * torch.tanh(source[irrep])  # an odd function keeps the parity
            else:
                result[irrep] = source[irrep] * gates[gated.index(irrep)]
        return result

    def temporaries(self) -> list[Features]:
        if not self.norm:
            return []
        widths = {SCALAR: sum(self.result.widths.values())}
        return [Features("squares", widths), Features("mean_square", widths)]

    def steps(self, settings: StepSettings) -> list[Step]:
        gate = FormulaStep(self.name, [self._placed_gate(irrep) for irrep in self.result.irreps])
        if not self.norm:
            return [gate]
        squares, mean_square = self.temporaries()
        return [
            FormulaStep("squares", [self._placed_square(irrep) for irrep in self.result.irreps]),
            _TotalStep("total", squares.variables, mean_square.variables),
            gate,
        ]

    def _gate_column(self, irrep: Irrep) -> int:
        """Return where an irrep's gates start among the source's scalars."""
        earlier_gates = [width for other, width in self.result.widths.items() if other.degree > 0 and other < irrep]
        return self.result.widths[SCALAR] + sum(earlier_gates)

    def _source_arguments(self, irrep: Irrep) -> dict[str, Argument]:
        arguments = {"before": self.source.argument(irrep)}
        if irrep.degree > 0:
            arguments["gate"] = self.source.argument(SCALAR, self._gate_column(irrep))
        return arguments

    def _norm_argument(self, column: int) -> Argument:
        return Argument(Place("norm", Row.ROW, sum(self.source.widths.values()), column), is_weight=True)

    def _placed_gate(self, irrep: Irrep) -> PlacedFormula:
        arguments = self._source_arguments(irrep)
        if self.norm:
            _, mean_square = self.temporaries()
            arguments["mean_square"] = mean_square.argument(SCALAR, _column(self.result, irrep))
            arguments["weight"] = self._norm_argument(_column(self.source, irrep))
            if irrep.degree > 0:
                arguments["gate_weight"] = self._norm_argument(self._gate_column(irrep))
        formula = partial(_gate, irrep, self.gain)
        return PlacedFormula(formula, self.result.widths[irrep], arguments, {"after": self.result.place(irrep)})

    def _placed_square(self, irrep: Irrep) -> PlacedFormula:
        squares, _ = self.temporaries()
        results = {"square": squares.place(SCALAR, offset=_column(self.result, irrep))}
        formula = partial(_square, len(self.result.irreps))
        return PlacedFormula(formula, self.result.widths[irrep], self._source_arguments(irrep), results)


def _column(features: Features, irrep: Irrep) -> int:
    """Return where an irrep's channels start when those of all irreps lie side by side."""
    return sum(width for other, width in features.widths.items() if other < irrep)


def _normalised(features: Tensors, weights: Tensor) -> Tensors:
    """Return the RMS norm of the features, in plain torch."""
    squares = [values.square().sum((1, 2), keepdim=True) / irrep.components**2 for irrep, values in features.items()]
    inverse = torch.rsqrt(torch.stack(squares).mean(0) + NORM_EPSILON)
    factors = weights[:, None].split([values.shape[2] for values in features.values()], dim=2)
    return {irrep: features[irrep] * inverse * factor for irrep, factor in zip(features, factors, strict=True)}


def _gate(
    irrep: Irrep,
    gain: float,
    before: Sequence[Value],
    gate: Sequence[Value] = (),
    mean_square: Sequence[Value] = (),
    weight: Sequence[Value] = (),
    gate_weight: Sequence[Value] = (),
) -> Values:
    """The formula of the gate. The last three arguments are given only with a norm."""
    if mean_square:
        inverse = Expression("inverse_root", mean_square[0] + NORM_EPSILON)
        before = [x * (inverse * weight[0]) for x in before]
        gate = [x * (inverse * gate_weight[0]) for x in gate]
    if irrep.degree > 0:
        return {"after": [x * (gain * silu(gate[0])) for x in before]}
    if irrep.odd:
        return {"after": [TANH_GAIN * Expression("tanh", before[0])]}
    return {"after": [gain * silu(before[0])]}


def _square(irrep_count: int, before: Sequence[Value], gate: Sequence[Value] = ()) -> Values:
    """The formula of one channel's share of the mean square."""
    total = sum((x * x for x in before), 0.0) / len(before) ** 2 + sum((x * x for x in gate), 0.0)
    return {"square": [total / irrep_count]}


class _TotalStep(Step):
    """Gives every channel the sum over all channels. That map equals its transpose, so it also serves backward."""

    is_linear = True

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        arrays = [(self.reads[0], phase), (self.writes[0], phase)]
        if not phase.runs_forward:
            arrays.reverse()
        return [TorchKernel(name, phase, _total, arrays)]


def _total(pair_index: Tensor, source: Tensor, result: Tensor) -> None:
    result.copy_(source.sum(1, keepdim=True))
