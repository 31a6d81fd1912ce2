"""Trains every scenario in one launch: runs.py DATA OUTPUT."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

import hvdtrain
from hvdtrain.models.nequip import NequIP
from hvdtrain.runtime.errors import ExplainedError
from tests import samples


def scenarios(data, output):
    three = {"train": f"{data}/three.xyz", "validation": 0}
    return {
        "mixed": {},
        "micro_batches": {"training": {"max_edges": 60}},
        "three_frames": {"data": three, "loss": {"stress": 0}, "training": {"batch_size": 10, "epochs": 30}},
        "plateau": {
            "optimizer": {"lr": 0.3},
            "schedule": {"name": "plateau", "patience": 1},
            "training": {"patience": 3, "epochs": 60},
        },
        "clipped": {
            "loss": {"kind": "huber", "huber_delta": 0.5},
            "optimizer": {"name": "adamw", "weight_decay": 0.1},
            "training": {"clip_norm": 1e-4},
        },
        "muon_zbl_two_stages": {
            "model": {"zbl": True},
            "optimizer": {"name": "muon", "weight_decay": 0.01},
            "second_stage": {"start": 0.5, "energy": 50},
        },
        "fine_tuned": {"model": {"init_from": f"{output}/three_frames", "freeze": ["layers.0"]}},
        "float32": {"dtype": "float32", "optimizer": {"lr": 0.01}},
        "mae": {"loss": {"kind": "mae"}, "training": {"epochs": 2, "ema_decay": None}},
    }


@contextmanager
def poisoned(when):
    """While training, the network gives NaN for the atoms of 64-atom frames, once `when(calls)` holds."""
    calls = 0

    def hook(module, arguments, energies):
        nonlocal calls
        if not (isinstance(module, NequIP) and module.training):
            return None
        batch = arguments[0].batch
        large = torch.bincount(batch)[batch] == 64
        calls += 1
        return energies * torch.where(large & when(calls), torch.nan, 1.0)

    with torch.nn.modules.module.register_module_forward_hook(hook):
        yield


def main(data, output):
    if os.environ.get("HOROVOD_RANK") == "0":
        time.sleep(float(os.environ.get("LATE_START", 0)))
    for name, sections in scenarios(data, output).items():
        hvdtrain.train(samples.config(data, output / name, **sections))
    with poisoned(lambda calls: True):
        hvdtrain.train(samples.config(data, output / "one_bad_frame"))
    with poisoned(lambda calls: calls > 5):
        sections = scenarios(data, output)["three_frames"]
        sections["training"]["checkpoint_every"] = 1
        try:
            hvdtrain.train(samples.config(data, output / "diverged", **sections))
        except ExplainedError as error:
            (output / f"diverged.{os.environ.get('HOROVOD_RANK', 0)}").write_text(str(error))
    (output / "imported_horovod").write_text(str("horovod" in sys.modules))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
