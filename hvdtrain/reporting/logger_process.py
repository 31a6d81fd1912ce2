"""One logger: reads a line of settings, then lines of metrics records, from standard input."""

import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Epochs = Iterable[tuple[int, dict[str, float]]]  # steps, and their values by name


def to_tensorboard(start: dict[str, Any], epochs: Epochs) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(Path(start["folder"], "tensorboard"), purge_step=start["step"] + 1) as writer:
        for step, values in epochs:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()


def to_wandb(start: dict[str, Any], epochs: Epochs) -> None:
    import wandb

    folder, config = Path(start["folder"]), start["config"]
    settings = {"id": start["id"], "resume": "allow", "dir": folder, "name": folder.name, "config": config}
    for name, variable in {"name": "WANDB_NAME", "id": "WANDB_RUN_ID", "dir": "WANDB_DIR"}.items():
        if os.environ.get(variable):  # an argument would override it
            del settings[name]
    with wandb.init(project=config["logging"]["wandb"], **settings) as run:
        run.define_metric("*", step_metric="step")
        for step, values in epochs:
            run.log(values | {"step": step})


def _epochs(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, float]]]:
    for records in filter(None, map(json.loads, lines)):
        values = {
            "/".join(filter(None, (record["split"], record.get("file"), head, name))): value
            for record in records
            for head, own in [("", record | record.get("timing", {})), *record.get("heads", {}).items()]
            for name, value in own.items()
            if isinstance(value, float)
        }
        yield records[0]["step"], values | {"epoch": records[0]["epoch"]}


if __name__ == "__main__":
    for number in (signal.SIGUSR1, signal.SIGTERM):  # meant for the trainer, which then closes the input
        signal.signal(number, signal.SIG_IGN)
    name = sys.argv[1]
    try:
        {"tensorboard": to_tensorboard, "wandb": to_wandb}[name](json.loads(sys.stdin.readline()), _epochs(sys.stdin))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Run `pip install {name}`.")
