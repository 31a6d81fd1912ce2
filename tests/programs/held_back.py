"""Joins the ranks, but rank 1 starts Horovod only once FILE exists: held_back.py FILE."""

import os
import sys
from pathlib import Path

from hvdtrain.distributed.engine import import_horovod
from hvdtrain.distributed.horovod_ranks import join_ranks
from tests.harness import wait_until

hvd = import_horovod()
real_init = hvd.init


def init():
    if os.environ["HOROVOD_RANK"] == "1":
        wait_until(Path(sys.argv[1]).exists)
    real_init()


hvd.init = init
assert join_ranks("cpu", interface=None).gather(1) == [1, 1]
