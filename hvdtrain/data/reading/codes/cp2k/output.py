"""CP2K's output by itself. It has the positions of a single point, or of a run's first step."""

from collections.abc import Iterator
from pathlib import Path

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.codes.cp2k import evaluations, run_files
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import lines_of
from hvdtrain.runtime.errors import FrameError

_NO_STEP = (
    "it holds no energy with its coordinates and cell: the run was cut short or aborted, or printed too little. "
    "Repeat it with PRINT_LEVEL MEDIUM, or leave the file out."
)
_FIRST_STEP = Finding(
    Kind.NOTE,
    "are the only steps whose positions the output has; for the others, put PROJECT-pos-1.xyz beside it and name that",
)


def _frames(path: Path) -> Iterator[RawFrame]:
    trajectory = run_files.trajectory_of(path)
    if trajectory:
        raise FrameError(
            f"the positions of this CP2K run are in {trajectory.name}. Name that file or the folder, and this output "
            "is read with it."
        )
    with lines_of(path, "CP2K") as lines:
        pending = None  # a frame waits, since it gets a finding if steps without positions follow it
        findings: list[Finding] = []
        for evaluation in evaluations.evaluations(lines):
            if evaluation.positions is None or evaluation.cell is None:
                findings = [_FIRST_STEP]
                continue
            if pending:
                yield pending.frame(findings)
            pending = evaluation
            findings = []
        if pending:
            yield pending.frame(findings)


FORMAT = FileFormat(
    "CP2K output",
    lambda head: evaluations.BANNER.search(head.text),
    lambda path, settings: steps.checked(_frames(path), settings, _NO_STEP),
    order=steps.AFTER_XYZ,
)
