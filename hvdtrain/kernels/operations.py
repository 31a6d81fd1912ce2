"""The operations that have generated kernels, and the phases of each."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar

from hvdtrain.kernels.layout import LayerLayout, Layout


class Phase(StrEnum):
    FORWARD = auto()
    BACKWARD = auto()
    DOUBLE_BACKWARD = auto()

    @property
    def array_groups(self) -> tuple[bool, ...]:
        """A phase's arrays come in groups, each shaped like the forward phase's inputs (True) or like its outputs."""
        return (True, False, True, True, False)[: {Phase.FORWARD: 2, Phase.BACKWARD: 3, Phase.DOUBLE_BACKWARD: 5}[self]]


class Operation:
    stem: ClassVar[str]

    def name(self, layout: Layout) -> str:
        """In generated source, where the phase follows it."""
        return self.stem


class Expansion(Operation):
    stem = "expand"


class Silu(Operation):
    stem = "silu"


@dataclass(frozen=True)
class LayerOperation(Operation):
    layer: LayerLayout

    def name(self, layout: Layout) -> str:
        return f"{self.stem}{layout.number(self.layer)}"


class Convolution(LayerOperation):
    stem = "convolve"


class SelfConnection(LayerOperation):
    stem = "mix"


class Gate(LayerOperation):
    stem = "gate"
