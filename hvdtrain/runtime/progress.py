"""A progress bar on a terminal, and occasional plain lines for several ranks or in a log file."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


class Progress:
    """Shows how much of `total` is done. `ranks` is the number of processes, which would garble a bar."""

    def __init__(self, title: str, total: int, ranks: int = 1, done: int = 0) -> None:
        self._title = title
        self._total = max(1, total)
        self._done = done
        self._detail = ""
        self._last_line = time.monotonic()
        self._bar = None
        if ranks == 1 and sys.stderr.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(desc=title, total=total, initial=done, leave=False, bar_format=layout)

    def advance(self, amount: int = 1, detail: str | None = None) -> None:
        self._done += amount
        self._detail = detail or self._detail
        if self._bar is not None:
            self._bar.set_postfix_str(self._detail, refresh=False)
            self._bar.update(amount)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: %.0f%%  %s", self._title, 100 * self._done / self._total, self._detail)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
