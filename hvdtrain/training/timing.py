"""Where an epoch's time went."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.runtime.ranks import Ranks

ACTIVITIES = ("data", "compute", "waiting", "update")


class Stopwatch:
    """One rank's seconds for each activity."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.restart()

    def restart(self) -> None:
        """Leave out the time since the last lap."""
        self._last = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Book the time since the last lap."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._last  # type: ignore[assignment]
        self._last = now

    def by_rank(self, ranks: Ranks) -> list[Any]:
        """The seconds of all ranks, which must all ask."""
        return ranks.gather(self.seconds, time_limit=True)


def mean_seconds(by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each activity's seconds, as the mean over the ranks."""
    return {activity: sum(seconds.get(activity, 0) for seconds in by_rank) / len(by_rank) for activity in ACTIVITIES}


def timing_record(by_rank: Sequence[Mapping[str, float]], frames: int) -> dict[str, float]:
    """Frames per second, each activity's share of the time, and the range of the ranks' shares in the model."""
    means = mean_seconds(by_rank)
    total = sum(means.values()) or float("inf")
    busy_shares = [seconds.get("compute", 0) / total for seconds in by_rank]
    return {
        "frames_per_second": frames / total,
        **{activity: seconds / total for activity, seconds in means.items()},
        "least_busy": min(busy_shares),
        "most_busy": max(busy_shares),
    }
