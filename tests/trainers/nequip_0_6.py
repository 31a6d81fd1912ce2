"""nequip-train 0.6, or hvdtrain's command in its place: nequip_0_6.py DATA EPOCHS."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import yaml

from hvdtrain.testing import record
from tests.trainers import ON_RANKS


def record_epoch(trainer):
    record("metrics", {name: value for name, value in trainer.mae_dict.items() if "wall" not in name})
    record("EMA", trainer.ema.shadow_params)


if __name__ == "__main__":
    data, epochs = sys.argv[1:]
    config = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.dump(config | {"dataset_file_name": f"{data}/frames.xyz", "max_epochs": int(epochs)}, file)
        sys.argv[1:] = [file.name]
        if not ON_RANKS:  # nequip 0.6 alone cannot read its own files with a current torch
            os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        runpy.run_module("hvdtrain.integrations.nequip" if ON_RANKS else "nequip.scripts.train", run_name="__main__")
