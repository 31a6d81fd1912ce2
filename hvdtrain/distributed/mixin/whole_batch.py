"""Joining the ranks' predictions and labels into those of the whole batch.

Every rank then works out the same loss, and its backward pass ends in a mean of the gradients over the ranks. That is
right for whatever came after the join, such as a penalty on the weights. Only one rank has the part of the gradient
that passes through its own predictions, so that part is first multiplied by the number of ranks.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.distributed import batchnorm
from hvdtrain.distributed.horovod_ranks import HorovodRanks
from hvdtrain.runtime.agreement import require_equal

Path = tuple[Any, ...]  # the keys and places that lead to a tensor in nested containers


def gather_batch(ranks: HorovodRanks, values: Any, frame_indices: Collection[str]) -> Any:
    """Return `values` with each tensor's rows from all ranks. `HorovodMixin.gather_batch` has the rules."""
    engine = ranks.engine
    share = engine.share
    if share is not None:
        if len(share.by_rank) == 1:  # every rank has the whole batch
            return values
        share.was_gathered = True
    has_stand_in = share is not None and share.is_empty

    local: dict[Path, Tensor] = {}

    def note(path: Path, tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            raise ValueError(f"gather_batch joins rows, and {_name(path)} is a single number. Gather before you sum.")
        local[path] = tensor[:0] if has_stand_in else tensor
        return local[path]

    sent = _map_tensors(values, note, keeps_others=False)
    needs_gradient = [path for path, tensor in local.items() if tensor.requires_grad]
    batchnorm.wait_for_running_ranks(engine)
    messages: list[Any] = ranks.gather_state(None if values is None else (sent, needs_gradient))
    tensors_by_rank = {rank: _tensors(message[0]) for rank, message in enumerate(messages) if message is not None}
    if not tensors_by_rank:
        return None
    _require_same_layout(tensors_by_rank, ranks.size)
    differentiated = {path for message in messages if message is not None for path in message[1]}
    backward_pass = _BackwardPass(ranks)

    def join(path: Path, like: Tensor) -> Tensor:
        parts = {rank: tensors[path].to(like.device) for rank, tensors in tensors_by_rank.items()}
        parts[ranks.rank] = local.get(path, like[:0])
        ordered = [parts[rank] for rank in sorted(parts)]
        if path and path[-1] in frame_indices:
            return torch.cat(_renumbered(ordered))
        joined = torch.cat(ordered)
        if path in differentiated and torch.is_grad_enabled():
            joined = joined.requires_grad_().clone()  # a rank without samples makes the backward pass too
            joined.register_hook(backward_pass.reaches_the_join)
        return joined

    return _map_tensors(messages[min(tensors_by_rank)][0] if values is None else values, join)


class _BackwardPass:
    """Makes a backward pass through one `gather_batch` leave the whole batch's gradient on every rank."""

    def __init__(self, ranks: HorovodRanks) -> None:
        self._engine = ranks.engine
        self._engine.is_averaging_due = False  # an earlier pass may have failed half way

    def reaches_the_join(self, gradient: Tensor) -> Tensor:
        if not self._engine.is_averaging_due:
            self._engine.is_averaging_due = True
            # torch's own DistributedDataParallel ends a backward pass in this way.
            torch.autograd.Variable._execution_engine.queue_callback(self._average_gradients)
        return gradient * self._engine.size

    def _average_gradients(self) -> None:
        engine = self._engine
        engine.is_averaging_due = False
        batchnorm.wait_for_running_ranks(engine)
        sums = dict(engine.gradient_sums)
        # An optimizer that the program has dropped may be freed on one rank sooner than on another.
        names_by_rank = engine.gather([gradient_sum.name for gradient_sum in sums.values()], engine.timeout)
        for optimizer, gradient_sum in sums.items():
            if all(gradient_sum.name in names for names in names_by_rank):
                gradient_sum.average(optimizer)


def _map_tensors(value: Any, change: Callable[[Path, Tensor], Any], keeps_others: bool = True, path: Path = ()) -> Any:
    """Return nested mappings, lists and tuples with each tensor changed. Other values are kept, or become None."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(item, change, keeps_others, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, change, keeps_others, (*path, place)) for place, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value if keeps_others else None


def _tensors(value: Any) -> dict[Path, Tensor]:
    tensors: dict[Path, Tensor] = {}
    _map_tensors(value, tensors.__setitem__)
    return tensors


def _require_same_layout(tensors_by_rank: Mapping[int, Mapping[Path, Tensor]], size: int) -> None:
    layouts = {}
    for rank, tensors in tensors_by_rank.items():
        layouts[rank] = {f"the shape of a row of {_name(path)}": list(row.shape[1:]) for path, row in tensors.items()}
    usual = next(iter(layouts.values()))
    cure = "Give gather_batch the same tensors on every rank, with one row for each sample, atom or label."
    require_equal([layouts.get(rank, usual) for rank in range(size)], cure)


def _renumbered(parts: Sequence[Tensor]) -> list[Tensor]:
    """Each rank counts its frames from 0, and these go on from the previous rank's."""
    renumbered = []
    frames_before = 0
    for part in parts:
        renumbered.append(part + frames_before)
        if len(part):
            frames_before += int(part.max()) + 1
    return renumbered


def _name(path: Path) -> str:
    return "values" + "".join(f"[{key!r}]" for key in path)
