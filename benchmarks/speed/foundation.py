"""SevenNet-0 and MACE beside their makers' code, on one thread each."""

import sys
from collections.abc import Iterator, Mapping
from itertools import count, repeat

import ase.io
from ase import Atoms
from ase.calculators.calculator import Calculator

import hvdtrain
from benchmarks.harness import MACE_PYTHON, Config, Options
from benchmarks.inputs import BPA, CUTOFF, ENDLESS, MPTRJ, data_file, sevennet_file, silicon
from benchmarks.turns import Program, Tick, speed_ratio, take_turns, tick_after_updates
from hvdtrain import cli
from hvdtrain.geometry.neighbours import find_pairs

_ADAM = {"name": "adam", "lr": 1e-4}


def sevennet(options: Options) -> Iterator[str]:
    """A training step and a force call of SevenNet-0, beside `sevenn`."""
    # Copies of four frames with the median number of pairs, so that the programs' orders do not matter.
    frames = sorted(ase.io.read(data_file(MPTRJ, options), ":"), key=_pair_count)
    batch = frames[len(frames) // 2 :][: options.size(4, quick=1)]
    ase.io.write(options.folder / "crystals.xyz", batch * 25)
    config = {
        "device": options.device,
        "data": {"train": options.folder / "crystals.xyz", "validation": 0},
        "model": {"init_from": sevennet_file(), "kernels": "fused"},
        "loss": {"stress": 1.0},
        "optimizer": _ADAM,
        "training": {"batch_size": len(batch), "epochs": ENDLESS},
    }
    programs = {"sevenn": Program(config, train_with_sevenn), "hvdtrain": Program(config)}
    yield from _compare(f"A step on {len(batch)} MPtrj crystals with stress", programs, options)

    cells = options.size(3, quick=1)
    config = {"model": sevennet_file(), "device": options.device, "cells": cells}
    programs = {"sevenn": Program(config, forces_of_sevenn), "hvdtrain": Program(config, forces_of_hvdtrain)}
    yield from _compare(f"A force call on {8 * cells**3} silicon atoms", programs, options)


def mace(options: Options) -> Iterator[str]:
    """A training step of MACE on five frames of 3BPA, beside `mace_run_train`."""
    features = options.size(128, quick=16)
    model = {"name": "mace", "cutoff": CUTOFF, "features": features, "l_max": 1, "layers": 2, "radial_basis": 8}
    config = {
        "device": options.device,
        "data": {"train": data_file(BPA, options), "validation": 0},
        "model": model | {"kernels": "fused"},
        "optimizer": _ADAM,
        "training": {"batch_size": options.size(5, quick=1)},
    }
    programs = {
        "mace_run_train": Program(config, train_with_mace, python=MACE_PYTHON),
        "hvdtrain in MACE's form": Program(config | {"model": config["model"] | {"radial_knots": None}}),
        "hvdtrain with a spline": Program(config),
    }
    yield from _compare(f"A step of {features}x0e+{features}x1o", programs, options)


def _compare(title: str, programs: Mapping[str, Program], options: Options) -> Iterator[str]:
    """Time the programs, of which the first is the makers' code."""
    timings = take_turns({name: [program] for name, program in programs.items()}, 2, options)
    peer, *ours = timings
    yield f"{title}, {peer}: {timings[peer]}"
    for name in ours:
        yield f"  {name}: {timings[name]}, {speed_ratio(timings[name], timings[peer])}"


def _pair_count(atoms: Atoms) -> int:
    return len(find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, CUTOFF).atoms)


def forces_of_hvdtrain(config: Config, tick: Tick) -> None:
    cli.main(["import", config["model"], "model.safetensors"])
    _call_forces(hvdtrain.Calculator("model.safetensors", config["device"], "fused"), config["cells"], tick)


def forces_of_sevenn(config: Config, tick: Tick) -> None:
    from sevenn.calculator import SevenNetCalculator

    _call_forces(SevenNetCalculator(config["model"], device=config["device"]), config["cells"], tick)


def _call_forces(calculator: Calculator, cells: int, tick: Tick) -> None:
    """Give each call other positions, so that both programs search for neighbours."""
    for seed in count():
        tick()
        calculator.get_forces(silicon(cells, seed))


def train_with_sevenn(config: Config, tick: Tick) -> None:
    """Use sevenn's trainer and loss. Its graphs are built beforehand, as they are in its runs."""
    from sevenn.train.dataload import graph_build
    from sevenn.train.trainer import Trainer
    from torch_geometric.data import Batch

    arguments, *_ = Trainer.args_from_checkpoint(config["model"]["init_from"])
    arguments["optimizer_args"] = {"lr": config["optimizer"]["lr"]}
    trainer = Trainer(**arguments, device=config["device"])
    frames = ase.io.read(config["data"]["train"], slice(config["training"]["batch_size"]))
    graphs = graph_build(frames, CUTOFF, transfer_info=False, y_from_calc=True)
    tick_after_updates(tick)
    trainer.run_one_epoch(map(Batch.from_data_list, repeat(graphs)), is_train=True)


def train_with_mace(config: Config, tick: Tick) -> None:
    from mace.cli.run_train import main

    features = config["model"]["features"]
    sys.argv[1:] = [
        "--name=peer",
        f"--train_file={config['data']['train']}",
        "--valid_fraction=0.05",
        "--energy_key=energy",
        "--forces_key=forces",
        "--E0s=average",
        f"--hidden_irreps={features}x0e+{features}x1o",
        f"--r_max={CUTOFF}",
        f"--batch_size={config['training']['batch_size']}",
        "--valid_batch_size=1",
        "--ema",
        "--default_dtype=float32",
        f"--device={config['device']}",
        "--plot=False",
    ]
    tick_after_updates(tick)
    main()
