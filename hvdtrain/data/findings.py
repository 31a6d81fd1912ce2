"""What a reader can find out about a frame beside its numbers. `labels` decides what follows from each kind."""

from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    NOTE = auto()
    """Says how the file was read, or what in it was not read. The frame stays as it is."""
    UNUSABLE_LABEL = auto()
    """The file has no real value for these labels, as when a number overflowed. They are left out."""
    OTHER_SURFACE = auto()
    """These labels are not those of the energy surface that the rest describe: a constraint changed them, or another
    method or state gave them. They are left out, and so is a frame that then has no label."""
    UNKNOWN_UNIT = auto()
    """Neither the format, the file nor the config gives a unit. The file is refused."""
    PREDICTED = auto()
    """A model made the labels. The file is refused, unless the config marks it as predicted."""


@dataclass(frozen=True)
class Finding:
    kind: Kind
    text: str
    """Completes "These frames ...", and names the cure if there is one."""
    labels: tuple[str, ...] = ()
    """The names of the targets that it bears on. If it names none, it bears on all."""
