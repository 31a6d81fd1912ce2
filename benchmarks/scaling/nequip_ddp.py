"""The nequip package on two ranks, with HorovodStrategy and with its own DDP."""

import os
import runpy
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Config, Options
from benchmarks.inputs import ENDLESS, MPTRJ, data_file
from benchmarks.speed.beside_nequip import nequip_train_config
from benchmarks.turns import Program, Tick, speed_ratio, take_turns, tick_after_updates

_RANKS = 2
_GLOBAL_BATCH = 8


def beside_ddp(options: Options) -> Iterator[str]:
    """A step of nequip-train on 8 MPtrj crystals and two ranks, beside its own DDP on the same batches."""
    data = data_file(MPTRJ, options)
    ours = _config(data, "hvdtrain.lightning.HorovodStrategy", _GLOBAL_BATCH, options)
    theirs = _config(data, "nequip.train.SimpleDDPStrategy", _GLOBAL_BATCH // _RANKS, options)
    contenders = {"ours": [Program(ours, train, _RANKS)], "DDP": [Program(theirs, train, _RANKS)]}
    strategy, ddp = take_turns(contenders, 20, options).values()
    yield f"HorovodStrategy {strategy}, DDP {ddp}: {speed_ratio(strategy, ddp)}"


def _config(data: Path, strategy: str, batch_size: int, options: Options) -> Config:
    config = nequip_train_config(data, options) | {"port": _free_port()}
    # The file is a random sample. Without shuffling, both strategies form the same global batches from it.
    config["data"]["train_dataloader"] |= {"batch_size": batch_size, "shuffle": False}
    config["trainer"] |= {"strategy": {"_target_": strategy}, "max_epochs": ENDLESS, "callbacks": None}
    return config


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def train(config: Config, tick: Tick) -> None:
    """Run nequip-train. DDP takes its ranks from these variables, as it does under torchrun."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(config["port"]), LOCAL_RANK=os.environ["HOROVOD_RANK"])
    tick_after_updates(tick)
    sys.argv[1:] = ["--config-path", str(Path.cwd()), "--config-name", "config"]
    runpy.run_module("nequip.scripts.train", run_name="__main__")
