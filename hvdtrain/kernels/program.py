"""A network's program: all its kernels in their order, as plain data.

`c/` and `triton/` print a program as source, and `passes` walks through it to launch the kernels.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hvdtrain.kernels.blocks.base import StepSettings
from hvdtrain.kernels.blocks.convolution import Convolution
from hvdtrain.kernels.expressions import Expression, Value, silu
from hvdtrain.kernels.formulas import Values, derive
from hvdtrain.kernels.harmonics import Terms, spherical_harmonics
from hvdtrain.kernels.irreps import SCALAR, Irrep
from hvdtrain.kernels.kernel_types import Kernel, Loop, Place, Row, RowKernel
from hvdtrain.kernels.layout import LayerLayout, Layout
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.steps import Step


class Shape(NamedTuple):
    """The size of a variable for one atom."""

    components: int
    width: int


@dataclass(frozen=True)
class ScheduledStep:
    """A step at its place in a layer: its kernels, and the variables that can be freed after it."""

    name: str
    kernels: Mapping[Phase, Sequence[Kernel]]
    last_needed: list[str]  # variables whose values neither a later step nor the forces need
    first_written: list[str]  # variables that a backward pass is done with after this step
    reads_only_inputs: bool  # if so, a backward pass that stops at this layer can skip the step


@dataclass(frozen=True)
class LayerProgram:
    """One layer's steps and variables. The last five fields name the variables that have a special role."""

    steps: list[ScheduledStep]
    variables: dict[str, Shape]
    inputs: dict[Irrep, str]
    outputs: dict[Irrep, str]  # which are the next layer's inputs
    read: str | None  # goes to the readout
    sent: list[str]  # what the convolution reads
    messages: list[str]  # what the convolution writes


@dataclass(frozen=True)
class Program:
    """The kernels of a network. Equal layers share theirs."""

    geometry: Mapping[Phase, RowKernel]  # from the pairs' vectors to their lengths and harmonics
    silu: Mapping[Phase, RowKernel]  # for radial networks that are evaluated for every pair; empty with a spline
    layers: Mapping[LayerLayout, LayerProgram]

    def kernels(self) -> Iterator[Kernel]:
        yield from self.geometry.values()
        yield from self.silu.values()
        for layer in self.layers.values():
            for step in layer.steps:
                for kernels in step.kernels.values():
                    yield from kernels


def plan_program(layout: Layout, terms: Terms, gradient_by_pair: bool) -> Program:
    """Return the program of a network with the given Clebsch–Gordan terms.

    With `gradient_by_pair`, a convolution gives the gradient of each pair's weight and slope even if it reads a spline.
    """
    settings = StepSettings(layout.l_max, layout.knots, terms, gradient_by_pair or not layout.knots)
    layers: dict[LayerLayout, LayerProgram] = {}
    for number, layer in enumerate(layout.layers):
        if layer not in layers:
            layers[layer] = _plan_layer(layer, number, settings)
    return Program(_geometry_kernels(layout.l_max), {} if layout.knots else _silu_kernels(), layers)


def _plan_layer(layer: LayerLayout, number: int, settings: StepSettings) -> LayerProgram:
    steps: list[Step] = []
    variables = {}
    for block in layer.blocks:
        steps += block.steps(settings)
        for features in [block.source, *block.temporaries(), block.result]:
            for irrep, width in features.widths.items():
                variables[features.variable(irrep)] = Shape(irrep.components, width)
    (convolution,) = [block for block in layer.blocks if isinstance(block, Convolution)]
    return LayerProgram(
        steps=list(_schedule(steps, number, set(layer.input.variables))),
        variables=variables,
        inputs={irrep: layer.input.variable(irrep) for irrep in layer.sources},
        outputs={irrep: layer.output.variable(irrep) for irrep in layer.outputs},
        read=layer.blocks[-1].result.variable(SCALAR) if layer.is_read else None,
        sent=convolution.source.variables,
        messages=convolution.result.variables,
    )


def _schedule(steps: Sequence[Step], layer_number: int, inputs: set[str]) -> Iterator[ScheduledStep]:
    """Work out for each step which variables it must add to, and which of them it is the last to need."""
    needed_for_forces = _variables_read([step for step in steps if not step.is_linear])
    written_earlier: set[str] = set()
    for position, step in enumerate(steps):
        read_later = _variables_read(steps[position + 1 :])
        kernels = {}
        for phase in Phase:
            # Running backward, a step writes the adjoints of what it reads.
            filled = written_earlier if phase.runs_forward else read_later
            kernels[phase] = step.kernels(f"{step.name}{layer_number}_{phase}", phase, filled)
        yield ScheduledStep(
            step.name,
            kernels,
            last_needed=[name for name in step.reads if name not in needed_for_forces | read_later],
            first_written=[name for name in step.writes if name not in written_earlier],
            reads_only_inputs=bool(step.reads) and inputs.issuperset(step.reads),
        )
        written_earlier.update(step.writes)


def _variables_read(steps: Sequence[Step]) -> set[str]:
    return set().union(*(step.reads for step in steps))


def _geometry(l_max: int, vector: Sequence[Value]) -> Values:
    """The formula of a pair's harmonics, with its length in place of the first, which is always 1."""
    x, y, z = vector
    square = x * x + y * y + z * z
    inverse = Expression("inverse_root", square)
    harmonics = spherical_harmonics(x * inverse, y * inverse, z * inverse, l_max)
    return {"geometry": [square * inverse, *harmonics[1:]]}


def _geometry_kernels(l_max: int) -> dict[Phase, RowKernel]:
    places = {"vector": Place("vector", Row.ROW, 3), "geometry": Place("geometry", Row.ROW, (l_max + 1) ** 2)}
    kernels = {}
    for phase in (Phase.VALUE, Phase.ADJOINT, Phase.TANGENT):  # the vectors need no gradient of the loss
        results = derive(partial(_geometry, l_max), {"vector": 3}, phase)
        kernels[phase] = RowKernel(f"geometry_{phase}", phase, [Loop(1, results, places)])
    return kernels


def _silu_kernels() -> dict[Phase, RowKernel]:
    places = {"before": Place("before", Row.ROW, 1), "after": Place("after", Row.ROW, 1)}
    kernels = {}
    for phase in Phase:
        results = derive(lambda before: {"after": [silu(before[0])]}, {"before": 1}, phase)
        kernels[phase] = RowKernel(f"silu_{phase}", phase, [Loop(1, results, places)])
    return kernels
