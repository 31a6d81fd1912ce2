"""Trains, and has one rank stop the run in each given way: stopped.py CONFIG WAY@STEP..."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import hvdtrain
from hvdtrain.config.loading import load_config
from hvdtrain.training.scoring import Scorer
from hvdtrain.training.step import Stepper

config = load_config(sys.argv[1])
rank, size = int(os.environ.get("HOROVOD_RANK", 0)), int(os.environ.get("HOROVOD_SIZE", 1))
real_step, real_evaluate = Stepper.step, Scorer.record


def step(self, *arguments):
    if self._state.position.step + 1 == int(when) and rank == size - 1 and way != "validation":
        if way == "STOP":
            Path(config.output, "STOP").touch()
        else:
            signal.raise_signal(signal.Signals[way])
    if self._state.position.step + 1 == int(when) and way == "STOP":
        time.sleep(1)  # the file is looked for a few times a second
    return real_step(self, *arguments)


def evaluate(self, *arguments, **keywords):
    if way == "validation" and self._state.position.step == int(when) and rank == size - 1:
        signal.raise_signal(signal.SIGTERM)
    return real_evaluate(self, *arguments, **keywords)


Stepper.step, Scorer.record = step, evaluate
for request in sys.argv[2:]:
    way, when = request.split("@")
    outcome = hvdtrain.train(config)
    on_disk = json.loads(Path(config.output, "status.json").read_text())
    print("OUTCOME", outcome.state, outcome.step, outcome.reason, "/", on_disk["state"], on_disk["step"], flush=True)
