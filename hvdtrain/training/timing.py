"""Where an epoch's time went."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.runtime.ranks import Ranks

ACTIVITIES = ("data", "compute", "waiting", "update")


class Stopwatch:
    """Seconds by activity. Each `lap` books the time since the one before."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[activity] += now - self._last  # type: ignore[assignment]
        self._last = now

    def by_rank(self, ranks: Ranks) -> list[Any]:
        return ranks.gather(self.seconds, time_limit=True)


def mean_seconds(by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(rank.get(name, 0) for rank in by_rank) / len(by_rank) for name in ACTIVITIES}


def timing_record(by_rank: Sequence[Mapping[str, float]], frames: int) -> dict[str, float]:
    """Frames per second, each activity's share of the time, and the range of the ranks' shares in the model."""
    seconds = mean_seconds(by_rank)
    total = sum(seconds.values()) or float("inf")
    busy = [rank.get("compute", 0) / total for rank in by_rank]
    shares = {name: spent / total for name, spent in seconds.items()}
    return {"frames_per_second": frames / total} | shares | {"least_busy": min(busy), "most_busy": max(busy)}
