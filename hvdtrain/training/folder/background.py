"""Writing files behind the training, so that no rank waits for a disk."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """Does one piece of work at a time in a thread. Its error is raised in the caller's thread, at the next call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="hvdtrain-writer")
        self._caller = threading.current_thread()
        self._work: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self.finish()
        self._caller = threading.current_thread()
        self._work = self._thread.submit(work)

    def finish(self) -> None:
        """Wait for the work, unless it is the work itself that asks."""
        if self._work is not None and threading.current_thread() is self._caller:
            work, self._work = self._work, None
            work.result()

    def raise_failure(self) -> None:
        """Raise the work's error if it has failed, without waiting for it."""
        if self._work is not None and self._work.done():
            self.finish()
