"""What the strategy knows of a kind of LightningModule: where its loss begins, and what a sample costs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin
from hvdtrain.distributed.mixin.shared_loader import Cost
from hvdtrain.geometry.regions import EDGES_PER_ATOM
from hvdtrain.integrations.nequip_fields import gather_fields
from hvdtrain.runtime.errors import InputError


@dataclass(frozen=True)
class Adapter:
    """The methods and submodules whose arguments are gathered, by dotted name, and the way to gather those."""

    places: Sequence[str] = ()
    cost: Cost | None = None
    gather: Callable[[HorovodMixin, tuple, dict], Any] = lambda ranks, *arguments: ranks.gather_batch(arguments)
    before_setup: Callable[[Any], None] = lambda trainer: None  # on rank 0, while the others wait
    after_testing: Callable[[HorovodMixin], None] = lambda ranks: None


def adapter_for(module: Any, trainer: Any) -> Adapter:
    """Return the adapter of the package that the module's class, or one of its bases, comes from."""
    classes = {f"{base.__module__}.{base.__name__}" for base in type(module).__mro__}
    if "nequip.train.lightning.NequIPLightningModule" in classes:
        return _nequip(module, trainer)
    if "schnetpack.task.AtomisticTask" in classes:
        return Adapter(
            places=["apply_constraints"],
            cost=_schnetpack_cost,
            before_setup=_split_schnetpacks_data,
            after_testing=_leave_schnetpacks_folder,
        )
    return Adapter()


def _nequip(module: Any, trainer: Any) -> Adapter:
    from nequip.data import _key_registry as registry
    from nequip.train import MetricsManager
    from nequip.train.callbacks import TestTimeXYZFileWriter

    if any(isinstance(callback, TestTimeXYZFileWriter) for callback in trainer.callbacks):
        raise InputError("TestTimeXYZFileWriter would write one rank's frames alone. Run `test` on one process.")
    module.world_size = 1  # nequip multiplies its loss by this, to undo DDP's mean

    def gather(ranks: HorovodMixin, arguments: tuple, keywords: dict) -> Any:
        return gather_fields(ranks, registry._GRAPH_FIELDS | registry._NODE_FIELDS, *arguments), keywords

    def cost(frame: Any) -> float:
        return frame["edge_index"].shape[1] + EDGES_PER_ATOM * len(frame["pos"])

    return Adapter([name for name, part in module.named_modules() if isinstance(part, MetricsManager)], cost, gather)


def _schnetpack_cost(frame: Any) -> float:
    return len(frame.get("_idx_i", ())) + EDGES_PER_ATOM * len(frame["_positions"])


def _split_schnetpacks_data(trainer: Any) -> None:
    """The first process to arrive draws the split. That must be rank 0, whose next random numbers are the batches."""
    if trainer.datamodule is not None and getattr(trainer.datamodule, "train_idx", ()) is None:
        trainer.datamodule.setup(trainer.state.fn)


def _leave_schnetpacks_folder(ranks: HorovodMixin) -> None:
    """`spktrain` ends by saving the best model from every process, into the folder that Hydra has changed to."""
    from hydra.core.hydra_config import HydraConfig

    if HydraConfig.initialized():
        os.chdir(ranks.output_folder("."))
