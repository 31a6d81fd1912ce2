"""MACE's symmetric contraction, which multiplies an atom's features with each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hvdtrain.kernels.blocks.base import Block, Counts, ReferenceInputs, Shapes, StepSettings, Tensors
from hvdtrain.kernels.couplings import couple
from hvdtrain.kernels.expressions import Value
from hvdtrain.kernels.formulas import Values
from hvdtrain.kernels.harmonics import Term, Terms
from hvdtrain.kernels.irreps import SCALAR, Coupling, Irrep
from hvdtrain.kernels.kernel_types import Place, Row
from hvdtrain.kernels.steps import Argument, FormulaStep, PlacedFormula, Step

_TERMS_PER_FORMULA = 80  # compilers take far more than twice as long for twice as many


@dataclass(frozen=True)
class SymmetricContraction(Block):
    """Sums the `couplings` of each degree, with a weight in `product` for each atom, coupling and channel.

    The source has one irrep of every degree from 0 on, and all irreps have the same width.
    """

    couplings: Sequence[Coupling]

    @property
    def _width(self) -> int:
        return self.source.widths[SCALAR]

    def weight_shapes(self, counts: Counts) -> Shapes:
        return {"product": (counts.atoms, len(self.couplings) * self._width)}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        scalars = source[SCALAR]
        sums = {irrep: scalars.new_zeros(len(scalars), irrep.components, self._width) for irrep in self.result.irreps}
        weights = inputs.weights["product"][:, None].split(self._width, dim=2)
        coupled = couple(self.couplings, inputs.coefficients, list(source.values()))
        for coupling, values, weight in zip(self.couplings, coupled, weights, strict=True):
            irrep = Irrep.of_harmonics(coupling.degree)
            sums[irrep] = sums[irrep] + weight * values
        return sums

    def steps(self, settings: StepSettings) -> list[Step]:
        formulas = []
        start = 0
        for group in _groups(self.couplings, settings.terms):
            formulas.append(self._placed_group(group, start, settings.terms))
            start += len(group)
        return [FormulaStep(self.name, formulas)]

    def _placed_group(self, group: Sequence[Coupling], start: int, terms: Terms) -> PlacedFormula:
        """Return the formula for the couplings in `group`, of which the first is number `start`."""
        factors = self.source.irreps
        outputs = self.result.irreps
        if start > 0:  # the first group has every irrep, so that it also sets those that no coupling uses
            factor_degrees: set[int] = set()
            for coupling in group:
                factor_degrees.update(coupling.factor_degrees)
            output_degrees = {coupling.degree for coupling in group}
            factors = [irrep for irrep in factors if irrep.degree in factor_degrees]
            outputs = [irrep for irrep in outputs if irrep.degree in output_degrees]

        width = self._width
        arguments = {f"x{irrep.degree}": self.source.argument(irrep) for irrep in factors}
        weights = Place("product", Row.ROW, stride=len(self.couplings) * width, offset=start * width, spacing=width)
        arguments["weights"] = Argument(weights, len(group), is_weight=True)
        results = {f"y{irrep.degree}": self.result.place(irrep) for irrep in outputs}
        return PlacedFormula(partial(_contraction, group, terms, outputs), width, arguments, results)


def _groups(couplings: Sequence[Coupling], terms: Terms) -> list[list[Coupling]]:
    """Split the couplings into runs that are short enough for one formula each."""
    groups: list[list[Coupling]] = []
    for coupling in couplings:
        if groups and _term_count([*groups[-1], coupling], terms) <= _TERMS_PER_FORMULA:
            groups[-1].append(coupling)
        else:
            groups.append([coupling])
    return groups


def _term_count(couplings: Sequence[Coupling], terms: Terms) -> int:
    """Return the number of terms in the couplings' formula, where a shared beginning counts once."""
    beginnings: set[Coupling] = set()
    for coupling in couplings:
        beginnings.update(coupling.beginnings())
    return sum(len(terms[beginning.steps[-1]]) for beginning in beginnings)


def _contraction(
    couplings: Sequence[Coupling],
    terms: Terms,
    outputs: Sequence[Irrep],
    weights: Sequence[Value],
    **features: Sequence[Value],
) -> Values:
    """The formula from the features `x0`, `x1` and so on to the sums `y0`, `y1` and so on, numbered by degree."""
    results: Values = {f"y{irrep.degree}": [0.0] * irrep.components for irrep in outputs}
    for weight, coupling in zip(weights, couplings, strict=True):
        values = features[f"x{coupling.first}"]
        for degrees in coupling.steps:
            values = _tensor_product(values, features[f"x{degrees[1]}"], terms[degrees], degrees[2])
        name = f"y{coupling.degree}"
        results[name] = [total + weight * value for total, value in zip(results[name], values, strict=True)]
    return results


def _tensor_product(left: Sequence[Value], right: Sequence[Value], terms: Sequence[Term], degree: int) -> list[Value]:
    """Return the components of one degree of a tensor product. In a square, the terms (i, j) and (j, i) are merged."""
    is_square = left is right
    merged: dict[tuple[int, int, int], float] = {}
    for i, j, k, coefficient in terms:
        components = (k, min(i, j), max(i, j)) if is_square else (k, i, j)
        merged[components] = merged.get(components, 0.0) + coefficient
    sums: list[Value] = [0.0] * (2 * degree + 1)
    for (k, i, j), coefficient in merged.items():
        sums[k] += coefficient * (left[i] * right[j])
    return sums
