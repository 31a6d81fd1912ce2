"""nequip 0.6 on several ranks: horovodrun -np N python -m hvdtrain.integrations.nequip config.yaml"""

import contextlib
import copy
import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import nequip
import torch

from hvdtrain.distributed.devices import DeviceChoice
from hvdtrain.distributed.horovod_ranks import join_ranks
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin
from hvdtrain.integrations.nequip_fields import OnWholeBatch
from hvdtrain.runtime.errors import InputError, show
from hvdtrain.runtime.ranks import on_writer

if not nequip.__version__.startswith("0.6."):
    raise ImportError(
        f"hvdtrain.integrations.nequip is for nequip 0.6, and {nequip.__version__} is installed. In a later nequip's "
        "config, set trainer.strategy to {_target_: hvdtrain.lightning.HorovodStrategy}."
    )

from nequip.data import _GRAPH_FIELDS, _NODE_FIELDS, AtomicData, dataset_from_config
from nequip.scripts import train as script
from nequip.train import trainer as nequip_trainer
from nequip.utils.torch_geometric import Batch

_NequipTrainer: Any = nequip_trainer.Trainer


class Trainer(HorovodMixin, _NequipTrainer):
    """nequip's Trainer. Its `batch_size` counts over all ranks."""

    # nequip finds its config keys in its own signature.
    @functools.wraps(_NequipTrainer.__init__)  # type: ignore[misc]
    def __init__(self, model: Any, device: str = "auto", **config: Any) -> None:
        self.join_ranks(_device_choice(device))
        root = config.get("root", ".")
        local = {"root": self.output_folder(root)}
        if not self.is_writer:
            local["verbose"] = "warning"
        _NequipTrainer.__init__(self, model, device=str(self.local_device), **config | local)
        self.device = device  # a restart compares this with the config
        self.kwargs["root"] = root  # where the processed data is

    def set_dataset(self, *datasets: Any, **named_datasets: Any) -> None:
        super().set_dataset(*datasets, **named_datasets)
        self.dl_train: Any = self.share_batches(self.dl_train, cost=lambda frame: frame.num_edges)
        self.dl_val: Any = self.share_batches(self.dl_val, cost=lambda frame: frame.num_edges)

    def init_metrics(self) -> None:
        """This is the last step before the first epoch, in a new run and in a restart."""
        super().init_metrics()
        self.distribute(self.model, self.optim, *([self.ema] if self.ema else []))
        self.loss: Any = OnWholeBatch(self.loss, self, _GRAPH_FIELDS | _NODE_FIELDS)
        self.metrics: Any = OnWholeBatch(self.metrics, self, _GRAPH_FIELDS | _NODE_FIELDS)

    def end_of_epoch_log(self) -> None:
        super().end_of_epoch_log()
        self.mae_dict: Any = self.gather(self.mae_dict)[0]  # stopping on wall time goes by rank 0's clock


def _device_choice(device: str) -> DeviceChoice:
    """A config for one process may name its GPU. Several ranks take one each."""
    kind, _, index = str(device).partition(":")
    return [int(index)] if index and not is_one_of_several() else kind


def _prepare_folder(folder: Path, config: Any) -> bool:
    """Do on one rank what the ranks must not do at once, and return whether there is a run to restart."""
    script.set_up_script_logger(config.get("log", None), config.verbose)
    restarts = (folder / "trainer.pth").exists()
    if restarts and not config.append:
        raise InputError(f"{folder} holds a run. Set append: true to go on with it, or choose another run_name.")
    if not restarts and folder.exists():
        print(f"{folder} has no trainer.pth, so it is cleared, as nequip-train would.", file=sys.stderr)
        shutil.rmtree(folder)
    script._set_global_options(config)
    for prefix in ("dataset", "validation_dataset"):
        if prefix in config:
            dataset_from_config(script.Config(copy.deepcopy(dict(config))), prefix)
    return restarts


def main() -> None:
    """Do what `nequip-train` does, with one rank in charge of the run's folder."""
    config = script.parse_command_line()
    # nequip 0.6 predates torch's safe loading, which must be told what its checkpoints and processed data hold.
    torch.serialization.add_safe_globals([AtomicData, Batch, torch.torch_version.TorchVersion])
    ranks = join_ranks(_device_choice(config.device))
    if not ranks.is_writer:
        os.environ["WANDB_MODE"] = "disabled"
    folder = Path(config.root, config.run_name)  # on every rank, since nequip refuses keys that were never read
    restarts = on_writer(ranks, lambda: _prepare_folder(folder, config))

    nequip_trainer.Trainer = Trainer  # where the script, and nequip's trainers with loggers, look for it
    trainer = script.restart(config) if restarts else script.fresh_start(config)
    trainer.save()
    offloads = config.gpu_oom_offload
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else contextlib.nullcontext():
        trainer.train()


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        show(str(error))
        sys.exit(error.exit_status)
