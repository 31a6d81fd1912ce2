"""Scripts for `compare_ranks`. Each trains without hvdtrain's help when it is alone, and with it under horovodrun."""

import os

ON_RANKS = "HOROVOD_RANK" in os.environ
STRATEGY_OVERRIDE = "++trainer.strategy._target_=hvdtrain.lightning.HorovodStrategy"


def strategy_overrides(ddp_overrides):
    """Hydra's overrides for this launch. With DDP_PORT, the package's own DDP runs on horovodrun's processes."""
    if not ON_RANKS:
        return []
    if "DDP_PORT" not in os.environ:
        return [STRATEGY_OVERRIDE]
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["DDP_PORT"], LOCAL_RANK=os.environ["HOROVOD_RANK"]
    )
    return ["++trainer.devices=2", *ddp_overrides]
