"""A time limit for collectives that are queued on a GPU. CUDA's own waits never give up, so a thread keeps watch."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_AFTER_THE_END = 10.0  # for the last collectives of a job whose other ranks have finished


class Event(Protocol):
    """A mark in a GPU's stream, as `torch.cuda.Event` is."""

    def query(self) -> bool: ...


class GpuWatch:
    """Calls `give_up` from its own thread if a collective does not end, with whether that took the whole time limit."""

    def __init__(self, job_has_ended: Callable[[], bool], give_up: Callable[[bool], None]) -> None:
        self._job_has_ended = job_has_ended
        self._give_up = give_up
        self._pending: deque[tuple[Event, float, float]] = deque()
        threading.Thread(target=self._watch, name="hvdtrain-gpu-watch", daemon=True).start()

    def expect(self, event: Event, timeout: float) -> None:
        """Note an event that was recorded after a collective."""
        self._pending.append((event, time.monotonic(), timeout))

    def _watch(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            while self._pending and self._pending[0][0].query():
                self._pending.popleft()
            if not self._pending:
                continue
            _, queued, timeout = self._pending[0]
            waited = time.monotonic() - queued
            if waited > timeout or (waited > _SECONDS_AFTER_THE_END and self._job_has_ended()):
                return self._give_up(waited > timeout)
