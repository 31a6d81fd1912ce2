"""What hvdtrain says while it works. Only the first rank speaks."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from hvdtrain.distributed.launchers import is_first_rank
from hvdtrain.runtime.text import visible
from hvdtrain.targets import TARGETS

UNITS = {target.name: f"m{target.unit}" for target in TARGETS}


class _Console(logging.Handler):
    to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning or self.to_stderr else sys.stdout
        try:
            tqdm.write(("Warning: " if warning else "") + visible(record.getMessage()), file=stream)
            stream.flush()
        except (OSError, ValueError):
            pass  # the launcher that read this pipe is gone, and the run must still be saved


_console = _Console()


def start_logging(keep_stdout_clear: bool = False) -> None:
    """Print the package's log, unless the program has set up logging itself."""
    logger = logging.getLogger("hvdtrain")
    _console.to_stderr |= keep_stdout_clear
    if not logger.hasHandlers():
        logger.addHandler(_console)
        logger.setLevel(logging.INFO)
    if not is_first_rank():
        logger.setLevel(logging.ERROR)


def error_summary(record: Mapping[str, Any]) -> str:
    """The RMSEs of a metrics record, in a line."""
    errors = [(name, record[f"{name}_rmse"], unit) for name, unit in UNITS.items()]
    return ", ".join(f"{name} {thousandths(value)} {unit}" for name, value, unit in errors if value is not None)


def error_lines(record: Mapping[str, Any], missing: str = "not finite", suffix: str = "") -> str:
    """The same, and below it a line for each head, if the frames have several."""
    heads = record["heads"] if len(record.get("heads", ())) > 1 else {}
    lines = [f"  head {head}: {error_summary(own) or missing}" for head, own in heads.items()]
    return "\n".join([(error_summary(record) or missing) + suffix, *lines])


def thousandths(value: float | None) -> str | None:
    """An error in the milli-units of UNITS."""
    return None if value is None else f"{1000 * value:.2f}"


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Columns aligned under the first row: the first to the left, the others to the right."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def _cell(value: Any) -> str:
    return "-" if value is None else visible(str(value)).replace("\n", "\\n")
