"""The process of one logger. It reads a line of settings, and then lines of metrics records, from standard input."""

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

    folder = Path(start["folder"])
    config = start["config"]
    settings = {"id": start["id"], "resume": "allow", "dir": folder, "name": folder.name, "config": config}
    for name, variable in {"name": "WANDB_NAME", "id": "WANDB_RUN_ID", "dir": "WANDB_DIR"}.items():
        if os.environ.get(variable):  # an argument would override it
            del settings[name]
    with wandb.init(project=config["logging"]["wandb"], **settings) as run:
        run.define_metric("*", step_metric="step")
        for step, values in epochs:
            run.log(values | {"step": step})


def _epochs(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the step and the named values of each line of records."""
    for line in lines:
        records = json.loads(line)
        if not records:
            continue
        values: dict[str, float] = {}
        for record in records:
            values |= _named_values(record | record.get("timing", {}), record["split"], record.get("file"))
            for head, errors in record.get("heads", {}).items():
                values |= _named_values(errors, record["split"], record.get("file"), head)
        yield records[0]["step"], values | {"epoch": records[0]["epoch"]}


def _named_values(fields: dict[str, Any], *groups: str | None) -> dict[str, float]:
    """Return the fields that are floats, under names such as validation/pbe/forces_rmse."""
    prefix = "/".join(group for group in groups if group)
    return {f"{prefix}/{name}": value for name, value in fields.items() if isinstance(value, float)}


def main(name: str) -> None:
    for number in (signal.SIGUSR1, signal.SIGTERM):  # meant for the trainer, which then closes the input
        signal.signal(number, signal.SIG_IGN)
    write = {"tensorboard": to_tensorboard, "wandb": to_wandb}[name]
    start = json.loads(sys.stdin.readline())
    try:
        write(start, _epochs(sys.stdin))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Run `pip install {name}`.")


if __name__ == "__main__":
    main(sys.argv[1])
