"""nequip-train, with one more config entry on ranks: nequip_today.py DATA EPOCHS [OVERRIDE]..."""

import runpy
import sys
from pathlib import Path

from tests.trainers import strategy_overrides

if __name__ == "__main__":
    data, epochs, *overrides = sys.argv[1:]
    overrides += [f"data.split_dataset.file_path={data}/frames.xyz", f"trainer.max_epochs={epochs}"]
    halved = [f"data.{split}_dataloader.batch_size=2" for split in ("train", "val", "test")]
    overrides += strategy_overrides(["++trainer.strategy._target_=nequip.train.SimpleDDPStrategy", *halved])
    sys.argv[1:] = ["--config-path", str(Path(__file__).parent), "--config-name", "nequip_today", *overrides]
    runpy.run_module("nequip.scripts.train", run_name="__main__")
