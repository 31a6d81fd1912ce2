"""Where an epoch's time went, and what to change if it was not the model."""

from collections.abc import Mapping, Sequence

ACTIVITIES = ("data", "compute", "waiting", "update")

_DOMINANT_SHARE = 0.35
_ADVICE = {
    "data": (
        "waiting for batches. Give each rank more CPU cores (--cpus-per-task), or put data.cache on a faster file "
        "system."
    ),
    "waiting": (
        "waiting for other ranks. Raise training.batch_size or use fewer ranks (`hvdtrain check --ranks N` shows the "
        "balance), and between nodes check cluster.interface."
    ),
}


def mean_seconds(by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(rank.get(name, 0) for rank in by_rank) / len(by_rank) for name in ACTIVITIES}


def timing_record(by_rank: Sequence[Mapping[str, float]], frames: int) -> dict[str, float]:
    """Frames per second, each activity's share of the time, and the range of the ranks' shares in the model."""
    seconds = mean_seconds(by_rank)
    total = sum(seconds.values()) or float("inf")
    busy = [rank.get("compute", 0) / total for rank in by_rank]
    shares = {name: spent / total for name, spent in seconds.items()}
    return {"frames_per_second": frames / total} | shares | {"least_busy": min(busy), "most_busy": max(busy)}


def advice(timing: Mapping[str, float]) -> str | None:
    name = max(_ADVICE, key=timing.__getitem__)
    return f"{timing[name]:.0%} of the time is spent {_ADVICE[name]}" if timing[name] > _DOMINANT_SHARE else None
