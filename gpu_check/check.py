"""What a part is given: the device, and the means to write its section of the report."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpu_check.runner import NOTES_VARIABLE


@dataclass
class Check:
    device: str
    out: Path
    failed: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def note(self, markdown: str) -> None:
        self._write(f"\n{markdown}\n")

    def expect(self, claim: str, holds: bool) -> None:
        """A claim that does not hold fails the part, which still goes on to its other claims."""
        self.failed |= not holds
        self._write(f"- {'Passed' if holds else '**Failed**'}: {claim}.")

    def at_most(self, what: str, value: float, limit: float) -> None:
        self.expect(f"{what}: {value:.1e} (at most {limit:.0e})", value <= limit)  # NaN fails too

    def _write(self, line: str) -> None:
        """At once, so that a part that crashes or is killed leaves what it has found."""
        print(line)
        with Path(os.environ[NOTES_VARIABLE]).open("a") as notes:
            print(line, file=notes)
