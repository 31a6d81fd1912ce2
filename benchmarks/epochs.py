"""Whole epochs, each trainer run by its own command, with one thread per process."""

import json
import re
import sys
import tempfile
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import yaml

from benchmarks.common import CUTOFF, MODELS, data_file, launcher, run_job


class Epoch(NamedTuple):
    seconds: float  # of the training steps
    memory: int = 0  # the largest peak of a process, in bytes
    timing: dict[str, float] | None = None
    with_validation: float = 0.0


def run_config(
    config: dict[str, Any], folder: Path, ranks: int = 1, threads: int = 1, python: str = sys.executable
) -> tuple[list[dict[str, Any]], int]:
    """The lines of metrics.jsonl, and the peak memory. Python prefers a copy of hvdtrain in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config | {"output": "run"}))
    _, memory = run_job([*launcher(ranks), python, "-m", "hvdtrain", "config.yaml"], folder, threads)
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()], memory


def hvdtrain_epoch(ranks: int, config: dict[str, Any], python: str = sys.executable) -> Epoch:
    """The median epoch, without the first if there are several."""
    with tempfile.TemporaryDirectory() as name:
        records, memory = run_config(config, Path(name), ranks, python=python)
    train = [record for record in records if record["split"] == "train"]
    middle = sorted(train[1:] or train, key=lambda record: record["seconds"])[len(train[1:]) // 2]
    whole = sum(record["seconds"] for record in records if record["epoch"] == middle["epoch"])
    return Epoch(middle["seconds"], memory, middle["timing"], whole)


def model_m(data: str | Path, batch_size: int, epochs: int, device: str, **form: Any) -> dict[str, Any]:
    """`data` is a file or the name of a data set. M has its default form, unless `form` changes that."""
    return {
        "device": device,
        "data": {"train": str(data if isinstance(data, Path) else data_file(data)), "validation": 0},
        "model": MODELS["M"] | {"cutoff": CUTOFF, "kernels": "fused"} | form,
        "loss": {"kind": "mse", "energy": 1.0, "stress": float(data == "mptrj")},
        "optimizer": {"name": "adam", "lr": 0.01, "weight_decay": 0.0},
        "training": {"batch_size": batch_size, "epochs": epochs},
    }


def epoch_timer() -> Any:
    """A Lightning callback, which nequip's config names."""
    from lightning import Callback

    class EpochTimer(Callback):
        def on_train_epoch_start(self, *_: Any) -> None:
            self.started = time.perf_counter()

        def on_train_epoch_end(self, *_: Any) -> None:
            print(f"EPOCH {time.perf_counter() - self.started}", flush=True)

    return EpochTimer()


def nequip_epoch(ranks: int, batch_size: int, device: str) -> Epoch:
    """`nequip-train` on mptrj with stress and EMA, under its own distributed strategy, without validation."""
    path, shape = str(data_file("mptrj")), MODELS["M"]
    elements = sorted({symbol for atoms in ase.io.iread(path) for symbol in atoms.symbols})
    loader = {"_target_": "torch.utils.data.DataLoader", "batch_size": batch_size // ranks}
    config = {
        "run": ["train"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 0,
            "train_file_path": path,
            "val_file_path": path,
            "transforms": [
                {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": elements},
                {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": CUTOFF},
            ],
            "train_dataloader": loader | {"shuffle": True},
            "val_dataloader": loader,
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "accelerator": device,
            "devices": ranks,
            "strategy": {"_target_": "nequip.train.SimpleDDPStrategy"},
            "max_epochs": 1,
            "limit_val_batches": 0,
            "logger": False,
            "enable_progress_bar": False,
            "callbacks": [{"_target_": "benchmarks.epochs.epoch_timer"}],
        },
        "training_module": {
            "_target_": "nequip.train.EMALightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceStressLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceStressMetrics"},
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.01},
            "model": {
                "_target_": "nequip.model.NequIPGNNModel",
                "seed": 0,
                "model_dtype": "float32",
                "type_names": elements,
                "r_max": CUTOFF,
                "num_layers": shape["layers"],
                "l_max": shape["l_max"],
                "parity": shape["parity"],
                "num_features": shape["features"],
                "radial_mlp_depth": len(shape["radial_hidden"]),
                "radial_mlp_width": shape["radial_hidden"][0],
                "avg_num_neighbors": 36.0,
                "per_type_energy_scales": 1.0,
                "per_type_energy_shifts": -6.0,
            },
        },
    }
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(config))))
        output, memory = run_job([Path(sys.executable).with_name("nequip-train"), "-cn", "config.yaml"], Path(name))
    return Epoch(max(map(float, re.findall(r"EPOCH (\d+\.\d+)", output))), memory)


def mace_epoch_seconds(output: str) -> list[float]:
    """From the times in the log of `mace_run_train`."""
    ends = [datetime.fromisoformat(stamp) for stamp in re.findall(r"(?m)^(\S+ \S+) INFO: Epoch \d+:", output)]
    return [(end - start).total_seconds() for start, end in pairwise(ends)]
