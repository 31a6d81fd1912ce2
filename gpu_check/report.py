"""The one report, made of the newest outcome of each part."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

PASSED = "passed"


@dataclass(frozen=True)
class Outcome:
    part: str
    result: str
    device: str
    date: str
    seconds: float
    notes: str
    log_tail: list[str]


class Report:
    """Outcomes are kept in `records` and not in `out`, because a scheduler may give each job an empty `out`."""

    def __init__(self, parts: Sequence[str], records: Path, out: Path) -> None:
        self.parts, self.records, self.out = parts, records, out
        self.file = out / "report.md"
        for folder in (records, out):
            folder.mkdir(parents=True, exist_ok=True)

    def add(self, outcome: Outcome) -> None:
        (self.records / f"{outcome.part}.json").write_text(json.dumps(asdict(outcome)))
        rows, sections = [], []
        for part in self.parts:
            record = self.records / f"{part}.json"
            if not record.exists():
                rows.append([part, "not run", "", "", ""])
                continue
            kept = Outcome(**json.loads(record.read_text()))
            result = kept.result if kept.result == PASSED else f"**{kept.result}**"
            rows.append([part, result, kept.device, f"{kept.seconds:.0f}", kept.date])
            sections += [f"## {part}", re.sub(r"\n{3,}", "\n\n", kept.notes.strip())]
            if kept.log_tail:
                sections += [f"The end of `{part}.log`:", fenced("\n".join(kept.log_tail))]
        summary = table(["Part", "Result", "Device", "Seconds", "Started"], rows)
        self.file.write_text("\n\n".join(filter(None, ["# hvdtrain's GPU check", summary, *sections])) + "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def fenced(text: str) -> str:
    return f"```text\n{text.rstrip()}\n```"
