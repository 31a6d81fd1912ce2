"""One contender of `benchmarks.foundation`: foundation_worker.py TASK FOLDER. It takes turns as release_worker does."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ase.io
from ase.build import bulk

from benchmarks import release_worker


def force_calls(calculator: Any, clock: Iterator[None]) -> None:
    """Each call has other positions, and both programs search for neighbours."""
    for seed, _ in enumerate(clock):
        atoms = bulk("Si", cubic=True).repeat(3)
        atoms.rattle(0.05, seed)
        calculator.get_forces(atoms)


def forces(config: dict[str, Any], clock: Iterator[None]) -> None:
    import hvdtrain
    from hvdtrain.cli import main

    main(["import", config["model"]["init_from"], "model.safetensors"])
    force_calls(hvdtrain.Calculator("model.safetensors", "cpu", "fused"), clock)


def sevenn_forces(config: dict[str, Any], clock: Iterator[None]) -> None:
    from sevenn.calculator import SevenNetCalculator

    force_calls(SevenNetCalculator(config["model"]["init_from"], device="cpu"), clock)


def step(config: dict[str, Any], clock: Iterator[None]) -> None:
    release_worker.train(Path.cwd())


def sevenn_step(config: dict[str, Any], clock: Iterator[None]) -> None:
    """Its own trainer and loss. Its graphs are built beforehand, as they are in its runs."""
    from sevenn.train.dataload import graph_build
    from sevenn.train.trainer import Trainer
    from torch_geometric.data import Batch

    arguments, *_ = Trainer.args_from_checkpoint(config["model"]["init_from"])
    trainer = Trainer(**arguments | {"optimizer_args": {"lr": config["optimizer"]["lr"]}}, device="cpu")
    graphs = graph_build(ase.io.read(config["data"]["train"][0], ":"), 5.0, transfer_info=False, y_from_calc=True)
    batches = (Batch.from_data_list(graphs[: config["training"]["batch_size"]]) for _ in clock)
    trainer.run_one_epoch(batches, is_train=True)


def mace_step(config: dict[str, Any], clock: Iterator[None]) -> None:
    from mace.cli.run_train import main

    loop, model = sys.modules["mace.tools.train"], config["model"]
    real = loop.take_step

    def take_step(*arguments: Any, **options: Any) -> Any:
        next(clock)
        return real(*arguments, **options)

    loop.take_step = take_step
    sys.argv[1:] = [
        f"--train_file={config['data']['train']}",
        f"--hidden_irreps={model['features']}x0e+{model['features']}x1o",
        f"--r_max={model['cutoff']}",
        f"--batch_size={config['training']['batch_size']}",
        *("--name=peer", "--valid_fraction=0.01", "--energy_key=energy", "--forces_key=forces", "--E0s=average"),
        *("--ema", "--default_dtype=float32", "--device=cpu", "--plot=False"),
    ]
    main()


if __name__ == "__main__":
    task, folder = sys.argv[1], Path(sys.argv[2])
    tasks = {function.__name__: function for function in (forces, sevenn_forces, step, sevenn_step, mace_step)}
    tasks[task](json.loads((folder / "config.yaml").read_text()), release_worker.turns(folder, idle=0))
