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
    """A log handler that prints without breaking a progress bar, and sends warnings to standard error."""

    to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning or self.to_stderr else sys.stdout
        prefix = "Warning: " if is_warning else ""
        try:
            tqdm.write(prefix + visible(record.getMessage()), file=stream)
            stream.flush()
        except (OSError, ValueError):
            pass  # the launcher that read this pipe is gone, and the run must still be saved


_console = _Console()


def start_logging(keep_stdout_clear: bool = False) -> None:
    """Print the package's log, unless the program has set up logging itself."""
    logger = logging.getLogger("hvdtrain")
    if keep_stdout_clear:
        _console.to_stderr = True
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
    """Return a record's RMSEs in a line that ends in `suffix`, and a line for each head if it has several.

    `missing` stands in a line that has no RMSE.
    """
    heads = record["heads"] if len(record.get("heads", ())) > 1 else {}
    lines = [f"  head {head}: {error_summary(errors_of_head) or missing}" for head, errors_of_head in heads.items()]
    return "\n".join([(error_summary(record) or missing) + suffix, *lines])


def thousandths(value: float | None) -> str | None:
    """An error in the milli-units of UNITS."""
    return None if value is None else f"{1000 * value:.2f}"


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Return rows as text in aligned columns: the first to the left, the others to the right."""
    cells = [list(map(_cell, row)) for row in rows]
    first_width, *widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *others in cells:
        lines.append("  ".join([first.ljust(first_width), *map(str.rjust, others, widths)]))
    return "\n".join(lines)


def _cell(value: Any) -> str:
    return "-" if value is None else visible(str(value)).replace("\n", "\\n")
