"""The batch that `training.batch_size: auto` chooses, and the defaults that follow any batch.

Only the training frames decide, never the ranks or the machine. docs/training.md has the rules in a table.
"""

from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.data.store.prepared import FrameSet

USUAL_BATCH = 10  # for which the schema's defaults were chosen

_FEWEST_STEPS_PER_EPOCH = 4
# The batch from each number of frames on. Many numbers of ranks divide these sizes.
_BATCH_BY_FRAMES = {0: USUAL_BATCH, 150: 16, 600: 24, 900: 32, 1300: 48, 1900: 64, 2700: 96, 3600: 128, 4500: 192}
_BATCH_BY_FRAMES |= {20_000: 256}
_EDGES_PER_MICRO_BATCH = 100_000
_FEWEST_STEPS_REMEMBERED = 10


def batch_size(frames: int, is_built_in: bool) -> int:
    """The batch for a number of training frames. That of a user's own network does not grow, as its memory would."""
    grown = max(size for fewest, size in _BATCH_BY_FRAMES.items() if frames >= fewest)
    largest = max(1, frames // _FEWEST_STEPS_PER_EPOCH)
    return min(grown if is_built_in else USUAL_BATCH, largest)


def memory_limit(config: Config, train: FrameSet) -> dict[str, Any]:
    """Micro-batches that keep a large batch from needing much more memory than the usual one."""
    edges_per_frame = float(train.column("edges").mean())
    limit = max(_EDGES_PER_MICRO_BATCH, round(USUAL_BATCH * edges_per_frame))
    if config.training.batch_size * edges_per_frame <= limit:
        return {}
    return {"training.max_edges": limit}


def growth(config: Config) -> float:
    """How many usual batches a step takes, or 1 for a smaller batch."""
    return max(1.0, config.training.batch_size / USUAL_BATCH)


def rate_factor(config: Config) -> float:
    """A larger batch has a less noisy gradient, which bears a higher learning rate."""
    return growth(config) ** (1 / 3)


def memories(config: Config) -> dict[str, Any]:
    """The lengths of the running means. They are counted in steps, of which a larger batch has fewer."""
    times = growth(config)
    if times == 1:
        return {}
    values: dict[str, Any] = {"training.ema_decay": _decay(100 / times)}
    if config.optimizer.name == "soap":
        values["optimizer.betas"] = [_decay(20 / times)] * 2
        values["optimizer.refresh_every"] = max(1, round(10 / times))
    return values


def _decay(steps: float) -> float:
    """The decay of a running mean that remembers about this many steps."""
    return round(1 - 1 / max(steps, _FEWEST_STEPS_REMEMBERED), 3)
