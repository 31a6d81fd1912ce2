"""What a reader can find out about a frame beside its numbers.

`labels` leaves labels out and counts the findings in a store's notes. Files are refused later, from those notes, since
that depends on what the frames are used for, and since `data.skip_unreadable` must not hide the cause.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    """What a finding means for the frame and for its file."""

    NOTE = auto()
    """Says how the file was read, or what in it was not read. The frame stays as it is."""
    UNUSABLE_LABEL = auto()
    """The file has no real value for these labels, as when a number overflowed. They are left out, and so is a
    frame that then has no label."""
    OTHER_SURFACE = auto()
    """These labels are not those of the energy surface that the rest describe: a constraint changed them, or another
    method or state gave them. They are left out, and so is a frame that then has no label."""
    UNKNOWN_UNIT = auto()
    """Neither the format, the file nor the config gives a unit, a sign or an element. The file is refused. If the
    finding names labels, the structure is known, and the file can still be used where no labels are needed."""
    PREDICTED = auto()
    """A model made the labels. The file is refused, unless the config marks it as predicted."""


@dataclass(frozen=True)
class Finding:
    """Something that is true of a frame, and that the user is told with the number of such frames."""

    kind: Kind
    text: str
    """Completes "These frames ...", and names the cure if there is one."""
    labels: tuple[str, ...] = ()
    """The names of the targets that it bears on. If it names none, it bears on all."""

    def as_key(self) -> str:
        """Return the text under which a store's notes count it."""
        return json.dumps([self.kind.name, self.text, self.labels])

    def about(self, frames: int) -> str:
        """Return the sentence that says it of so many frames."""
        return f"{frames:,} frames {self.text}."


def findings_in(notes: Mapping[str, Any]) -> dict[Finding, int]:
    """Return the findings in the notes of one file, each with the number of frames that have it."""
    frames_by_finding = {}
    for key, frames in notes["findings"].items():
        kind, text, labels = json.loads(key)
        frames_by_finding[Finding(Kind[kind], text, tuple(labels))] = frames
    return frames_by_finding
