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
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) and batches):
            raise
        raise ExplainedError(_explanation(max(batches, key=lambda b: b.column("edges").sum()), device)) from None


def _explanation(batch: FrameSet, device: torch.device) -> str:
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
