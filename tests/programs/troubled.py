"""The command line, with one rank in trouble during its third step: troubled.py TROUBLE ARGUMENTS..."""

import os
import signal
import sys
import time

import torch

from hvdtrain.cli import main
from hvdtrain.training.step import Stepper

trouble, rank = sys.argv[1], os.environ.get("HOROVOD_RANK", "0")
real_gradient = Stepper._gradient


def gradient(self, batches):
    if self._state.position.step == 2:
        match trouble, rank:
            case "raise", "1":
                print(f"raised at {time.time()}", flush=True)
                raise ZeroDivisionError("the real cause")
            case ("raise", "0") | ("hang", "1"):
                time.sleep(600)
            case ("freeze", "1") | ("freeze 0", "0"):
                os.kill(os.getpid(), signal.SIGSTOP)
            case "die", "1":
                os.kill(os.getpid(), signal.SIGKILL)
            case "memory", _:
                torch.empty(2**55)
    return real_gradient(self, batches)


Stepper._gradient = gradient
sys.exit(main(sys.argv[2:]))
