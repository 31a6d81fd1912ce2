"""The four quantities that training on forces needs of every variable."""

from enum import StrEnum, auto


class Phase(StrEnum):
    """A variable's value or one of its derivatives, in the order in which the passes compute them."""

    VALUE = auto()
    ADJOINT = auto()  # the energy's derivative with respect to it, which ends in the forces
    TANGENT = auto()  # its rate of change as the atoms move along the loss's derivative with respect to the forces
    ADJOINT_TANGENT = auto()  # the adjoint's rate of change, which is the loss's derivative with respect to it

    def __init__(self, name: str) -> None:
        self.runs_forward = name in ("value", "tangent")


class Stack(StrEnum):
    """Two phases of a variable, one below the other in memory.

    A weight's gradient is valueᵀ · adjoint tangent + tangentᵀ · adjoint. Stacked in this order, that is one product.
    """

    FORWARD = auto()
    BACKWARD = auto()

    def __init__(self, name: str) -> None:
        self.phases = (Phase.VALUE, Phase.TANGENT) if name == "forward" else (Phase.ADJOINT_TANGENT, Phase.ADJOINT)
