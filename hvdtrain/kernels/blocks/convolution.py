"""The convolution, the one block in which atoms send their features to their neighbours."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch

from hvdtrain.kernels.blocks.base import Block, ReferenceInputs, StepSettings, Tensors
from hvdtrain.kernels.blocks.path_formula import PathFormula
from hvdtrain.kernels.irreps import SCALAR, Irrep, Path
from hvdtrain.kernels.kernel_types import ConvolutionKernel, Kernel, Loop, Place, Row
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.steps import Step
from hvdtrain.runtime.exchange import Exchange


@dataclass(frozen=True)
class Convolution(Block):
    """Sums each atom's messages. On each path, a message is radial weight × sender's features ⊗ harmonics.

    Both atoms of a pair send to each other. A message uses the direction from its receiver to its sender, so the second
    atom sees the harmonics of odd degrees with the opposite sign. The radial weights are the layer's `table`, which
    the network computes, and so it is not among the shapes of the weights.
    """

    paths: Sequence[Path]

    @property
    def path_widths(self) -> list[int]:
        return [self.source.widths[path.source] for path in self.paths]

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        neighbours = inputs.neighbours
        if neighbours.exchange:
            source = _with_ghosts(source, neighbours.exchange)
        receivers = neighbours.pair_index.flatten()
        senders = neighbours.pair_index.flip(0).flatten()
        sent = {irrep: values.index_select(0, senders) for irrep, values in source.items()}

        degrees = range(math.isqrt(inputs.harmonics.shape[1]))
        harmonics = []  # by degree, with a row for each message
        for degree, values in enumerate(inputs.harmonics.split([2 * degree + 1 for degree in degrees], dim=1)):
            harmonics.append(torch.cat([values, -values if degree % 2 else values]))

        table = inputs.weights["table"]
        sums: dict[Irrep, list[torch.Tensor]] = {target: [] for target in self.result.irreps}
        for path, radial in zip(self.paths, table.split(self.path_widths, dim=1), strict=True):
            coefficients = inputs.coefficients[path.degrees].to(table.dtype)
            matrices = torch.einsum("ijk,ej->eki", coefficients, harmonics[path.harmonic])
            shape = (path.target.components, self.source.widths[path.source])
            messages = (matrices @ sent[path.source]).view(2, len(table), *shape) * radial[:, None]
            total = messages.new_zeros(len(source[SCALAR]), *shape).index_add(0, receivers, messages.flatten(0, 1))
            sums[path.target].append(total)
        atoms = len(neighbours.species)  # what ghosts receive is dropped
        return {target: torch.cat(totals, dim=2)[:atoms] for target, totals in sums.items()}

    def steps(self, settings: StepSettings) -> list[Step]:
        return [_ConvolutionStep(self, settings)]


def _with_ghosts(features: Tensors, exchange: Exchange) -> Tensors:
    """Return the features with the ghosts' rows after the atoms'. All irreps travel in one exchange."""
    flat = [values.flatten(1) for values in features.values()]
    rows = torch.cat(flat, dim=1)
    longer = torch.cat([rows, exchange.fetch(rows)]).split([values.shape[1] for values in flat], dim=1)
    return {irrep: part.unflatten(1, features[irrep].shape[1:]) for irrep, part in zip(features, longer, strict=True)}


class _ConvolutionStep(Step):
    """One kernel for each phase, with a loop for each path. It also adds to the geometry's adjoint."""

    def __init__(self, block: Convolution, settings: StepSettings) -> None:
        super().__init__(block.name, block.source.variables, block.result.variables)
        self._block = block
        self._settings = settings

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        block, settings = self._block, self._settings
        loops = []
        table_column = 0
        message_columns = dict.fromkeys(block.result.irreps, 0)
        for path, width in zip(block.paths, block.path_widths, strict=True):
            formula = PathFormula(path, settings.terms[path.degrees], settings.knots, settings.gradient_by_pair)
            places = self._places(path, table_column, message_columns[path.target])
            loops.append(Loop(width, formula.derive(phase), places))
            table_column += width
            message_columns[path.target] += width
        widest = max(block.path_widths)
        return [ConvolutionKernel(name, phase, loops, block.paths, block.source.irreps, table_column, widest)]

    def _places(self, path: Path, table_column: int, message_column: int) -> dict[str, Place]:
        """Return the places of the names in `PathFormula`, for a path whose channels start at the given columns."""
        block, settings = self._block, self._settings
        columns = sum(block.path_widths)
        by_pair = Place("table", Row.PAIR, columns, table_column, spacing=f"pairs * {columns}")
        by_knot = Place("table", Row.KNOT, columns, table_column, spacing=columns)
        return {
            "geometry": Place("geometry", Row.PAIR, (settings.l_max + 1) ** 2),
            "table": by_knot if settings.knots else by_pair,
            "table_gradient": by_pair if settings.gradient_by_pair else by_knot,
            "first": block.source.place(path.source, Row.FIRST),
            "second": block.source.place(path.source, Row.SECOND),
            "to_first": block.result.place(path.target, Row.FIRST, message_column),
            "to_second": block.result.place(path.target, Row.SECOND, message_column),
        }
