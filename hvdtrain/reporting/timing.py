"""Where an epoch's time went, and what to change if it was not the model."""

from collections.abc import Mapping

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


def timing_record(seconds: Mapping[str, float], frames: int) -> dict[str, float]:
    """Frames per second, and each activity's share of the time."""
    total = sum(seconds.values()) or float("inf")
    return {"frames_per_second": frames / total} | {name: seconds.get(name, 0) / total for name in ACTIVITIES}


def advice(timing: Mapping[str, float]) -> str | None:
    name = max(_ADVICE, key=timing.__getitem__)
    return f"{timing[name]:.0%} of the time is spent {_ADVICE[name]}" if timing[name] > _DOMINANT_SHARE else None
