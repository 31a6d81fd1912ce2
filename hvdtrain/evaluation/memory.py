"""Running out of memory, explained by the frames that were being worked on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import ExplainedError

SMALLER_MODEL = "lower model.features, model.l_max or model.cutoff"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def explained_memory(batches: Sequence[FrameSet], device: torch.device) -> Iterator[None]:
    """Turn running out of memory into an error that names the largest of the batches, and the cure."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) and batches):
            raise
        largest = max(batches, key=lambda batch: batch.column("edges").sum())
        raise ExplainedError(_explanation(largest, device)) from None


def _explanation(batch: FrameSet, device: torch.device) -> str:
    """Return the message for a batch that did not fit, whose cure depends on its largest frame."""
    edges = batch.column("edges")
    largest = batch[[edges.argmax()]]
    frame = f"{batch.store.locate(largest.rows[0])} ({largest.column('atoms')[0]:,} atoms, {edges.max():,} edges)"
    too_large = (
        f"Split it over more ranks with training.split_above: {edges.max() - 1} or less, leave it out, or "
        f"{SMALLER_MODEL} in a new run."
    )
    if len(batch) == 1:
        return f"Out of memory on {device}: {frame} does not fit. {too_large}"
    cure = f"Set training.max_edges to {edges.sum() // 2} or less, which does not change the result, and run it again."
    if edges.max() > edges.sum() / 2:
        cure += f" If that does not help, {frame} is too large by itself. {too_large}"
    return f"Out of memory on {device}, with {len(batch)} frames and {edges.sum():,} edges at once. {cure}"
