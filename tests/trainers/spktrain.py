"""SchNetPack's spktrain, with one more config entry on ranks: spktrain.py DATA EPOCHS [OVERRIDE]..."""

import os
import sys
from pathlib import Path

from tests.trainers import strategy_overrides

if __name__ == "__main__":
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # SchNetPack's checkpoints hold its modules
    os.environ["PWD"] = str(Path(__file__).parent)  # where it looks for experiments
    from schnetpack import cli

    data, epochs, *overrides = sys.argv[1:]
    overrides += ["experiment=schnet", f"data.datapath={data}/frames.db", f"trainer.max_epochs={epochs}"]
    overrides += strategy_overrides(["++trainer.strategy=ddp", "data.batch_size=2"])
    sys.argv[1:] = overrides
    cli.train()
