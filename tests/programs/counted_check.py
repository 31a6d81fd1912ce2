"""`hvdtrain check c.yaml`, which counts the frames it parses or stalls part-way: counted_check.py MODE FOLDER."""

import os
import sys
import time
from pathlib import Path

from hvdtrain.cli import main
from hvdtrain.data.reading.labels import Labeller

mode, folder = sys.argv[1], Path(sys.argv[2])
real_interpret, parsed = Labeller.interpret, 0


def interpret(self, raw):
    global parsed
    parsed += 1
    if mode == "stall" and parsed == 1000:
        (folder / "stalled").touch()
        time.sleep(600)
    return real_interpret(self, raw)


Labeller.interpret = interpret
status = main(["check", "c.yaml"])
(folder / f"parsed.{os.environ.get('HOROVOD_RANK')}").write_text(str(parsed))
sys.exit(status)
