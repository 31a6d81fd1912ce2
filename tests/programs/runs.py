"""Trains every scenario in one launch: runs.py DATA OUTPUT."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import hvdtrain
from hvdtrain.models.nequip import NequIP
from hvdtrain.runtime.errors import ExplainedError
from tests import samples


def scenarios(data, output):
    three = {"train": f"{data}/three.xyz", "validation": 0}
    shipped = {
        "loss": {"kind": "huber"},
        "optimizer": {"name": "soap", "lr": 0.035},
        "training": {"clip_norm": 0.05, "epochs": 5},
    }
    return {
        "shipped_defaults": shipped,
        "shipped_defaults_in_float32": shipped | {"dtype": "float32", "training": {"clip_norm": 0.05, "epochs": 1}},
        "mixed": {},
        "micro_batches": {"training": {"max_edges": 60}},
        "three_frames": {"data": three, "loss": {"stress": 0}, "training": {"batch_size": 10, "epochs": 30}},
        "plateau": {
            "model": {"preset": None},  # with products, this rate magnifies rounding errors beyond the tolerance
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
        "charged": {"data": {"train": f"{data}/charged.xyz", "validation": 0.3}, "training": {"epochs": 3}},
        "soap": {"optimizer": {"name": "soap", "lr": 0.02}, "training": {"epochs": 17}},  # 102 steps
        "float32": {"dtype": "float32", "optimizer": {"lr": 0.01}},
        "mae": {"loss": {"kind": "mae"}, "training": {"epochs": 2, "ema_decay": None}},
    }


@contextmanager
def poisoned(when):
    """While training, the network gives NaN for the atoms of 64-atom frames, once `when(calls)` holds."""
    calls, real = 0, NequIP.with_pair_gradients

    def with_pair_gradients(network, graph, shares):
        nonlocal calls
        outputs, gradients = real(network, graph, shares)
        if not network.training:
            return outputs, gradients
        calls += 1
        factors = torch.where((torch.bincount(graph.batch)[graph.batch] == 64) & when(calls), torch.nan, 1.0)
        return {"energy": outputs["energy"] * factors}, gradients * factors[graph.pair_index[0], None]

    with mock.patch.object(NequIP, "with_pair_gradients", with_pair_gradients):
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
