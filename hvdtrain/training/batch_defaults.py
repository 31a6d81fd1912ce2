"""The batch that `training.batch_size: auto` chooses, and the defaults that follow any batch.

Only the training frames decide, never the ranks or the machine. docs/training.md has the rules in a table.
"""

from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.store.prepared import FrameSet

USUAL_BATCH = 10  # for which the schema's defaults were chosen

_LARGER_BATCHES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384)  # many numbers of ranks divide these
_MOST_ATOMS = 8192  # in a larger batch; none with more has been tried
_FEWEST_STEPS_PER_EPOCH = 4
# A new model of a material runs out of data before it runs out of steps. A molecule's gains from every step.
_STEPS_FOR_A_NEW_MATERIAL = 12
_STEPS_OTHERWISE = 48
_LARGEST_VOLUME_IN_A_MATERIAL = 100  # Å³ for each atom; with more, a cell is a box around a molecule
_EDGES_PER_MICRO_BATCH = 100_000
_FEWEST_STEPS_REMEMBERED = 10
_STEPS_AVERAGED = 500


def batch_size(train: FrameSet, is_built_in: bool, is_new: bool) -> int:
    """The batch for the training frames. That of a user's own network does not grow, as its memory would."""
    chosen = min(USUAL_BATCH, max(1, len(train) // _FEWEST_STEPS_PER_EPOCH))
    if not is_built_in:
        return chosen
    fewest_steps = _STEPS_FOR_A_NEW_MATERIAL if is_new and is_mostly_material(train) else _STEPS_OTHERWISE
    atoms_per_frame = train.column("atoms").mean()
    for size in _LARGER_BATCHES:
        if plan.steps_per_epoch(train, size) >= fewest_steps and size * atoms_per_frame <= _MOST_ATOMS:
            chosen = size
    return chosen


def is_mostly_material(train: FrameSet) -> bool:
    """Whether most frames are cells that are filled with atoms, and not molecules with or without a box."""
    is_periodic = train.column("pbc").any(axis=1)
    is_filled = train.column("volume") <= _LARGEST_VOLUME_IN_A_MATERIAL * train.column("atoms")
    return bool((is_periodic & is_filled).mean() > 0.5)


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
    values: dict[str, Any] = {"training.ema_decay": _decay(_STEPS_AVERAGED / times)}
    if config.optimizer.name == "soap":
        values["optimizer.betas"] = [_decay(20 / times)] * 2
        values["optimizer.refresh_every"] = max(1, round(10 / times))
    return values


def _decay(steps: float) -> float:
    """The decay of a running mean that remembers about this many steps."""
    return round(1 - 1 / max(steps, _FEWEST_STEPS_REMEMBERED), 3)
