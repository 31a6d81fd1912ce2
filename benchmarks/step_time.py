"""Times one Adam step on energies and forces, in hvdtrain and in the nequip package, on one thread.

HVDTRAIN_DATA=FOLDER python -m benchmarks.step_time [--data mptrj]
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
from ase import Atoms
from torch import Tensor, nn

from benchmarks.nequip_peer import build_peer, copy_weights, peer_batch
from hvdtrain.data.neighbours import find_pairs
from hvdtrain.graph import Graph
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential

CUTOFF = 5.0
COMMON = {"layers": 4, "features": 32, "radial_hidden": [64, 64], "dtype": torch.float32}
MODELS = {"S": {"l_max": 1, "parity": True}, "M": {"l_max": 2, "parity": False}}
DATA = {"3bpa": ("3bpa/train_300K.xyz", 5), "mptrj": ("materials/mptrj-random-1k.xyz", 8)}  # file, frames

Step = Callable[[], float]


def training_step(model: nn.Module, predict: Callable[[], Sequence[Tensor]]) -> Step:
    """The labels cost the same whatever they are, so the loss pulls every prediction towards one."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.stack([(values - 1).square().mean().double() for values in predict()]).sum()
        loss.backward(inputs=list(model.parameters()))
        optimizer.step()
        return loss.item()

    return step


def both_steps(frames: Sequence[Atoms], elements: list[str], model: dict[str, Any]) -> dict[str, Step]:
    """Steps of the same function on the same frames. Periodic frames train on stress too."""
    species = [np.array([elements.index(symbol) for symbol in frame.symbols]) for frame in frames]
    pairs = [find_pairs(frame.positions, frame.cell.array, frame.pbc, CUTOFF) for frame in frames]
    graph = Graph.join(species, pairs, torch.float32)
    periodic = all(frame.pbc.all() and frame.cell.volume < 1e4 for frame in frames)  # not a box of vacuum
    volumes = torch.tensor([frame.cell.volume for frame in frames]) if periodic else None
    settings = COMMON | model | {"average_neighbours": 2 * len(graph.pair_vectors) / len(graph.species)}

    peer, batch = build_peer(elements, CUTOFF, **settings), peer_batch(frames, elements, CUTOFF)
    network = NequIP(elements, CUTOFF, **settings)
    copy_weights(peer, network)
    network.use_kernels("fused")
    potential = Potential(network, elements, CUTOFF)

    def predict() -> list[Tensor]:
        result = potential(graph, volumes)
        return [result.energy, result.forces, *([] if result.stress is None else [result.stress])]

    def peer_predict() -> list[Tensor]:
        result = peer(dict(batch))
        return [result["total_energy"], result["forces"], *([result["stress"]] if periodic else [])]

    ours, theirs = predict()[1], peer_predict()[1]
    if not (ours - theirs).abs().max() < 1e-3 * theirs.abs().max():
        raise SystemExit("The two models predict different forces, so their times cannot be compared.")
    return {"hvdtrain": training_step(potential, predict), "nequip": training_step(peer, peer_predict)}


def median_seconds(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Taking turns spreads a change in the machine's load over both."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # untimed: the other's turn has emptied the caches
            for _ in range(3):
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", choices=DATA, default="3bpa")
    parser.add_argument("--rounds", type=int, default=5, help="turns of three timed steps each")
    arguments = parser.parse_args()
    name, count = DATA[arguments.data]
    path = Path(os.environ.get("HVDTRAIN_DATA", "."), name)
    if not path.is_file():
        parser.error(f"{path} does not exist. Set HVDTRAIN_DATA to the folder that holds {name}.")

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # nequip's advice on settings that do not affect speed
    everything = ase.io.read(path, ":")
    elements = sorted({symbol for frame in everything for symbol in frame.symbols})
    frames = everything[:count]
    edges = sum(2 * len(find_pairs(f.positions, f.cell.array, f.pbc, CUTOFF).atoms) for f in frames)
    print(f"{name}: {count} frames, {sum(map(len, frames))} atoms, {edges} edges, float32, one thread")
    print(f"{'model':<6}{'hvdtrain':>12}{'nequip eager':>15}{'ratio':>8}")
    for label, model in MODELS.items():
        seconds = median_seconds(both_steps(frames, elements, model), arguments.rounds)
        ours, theirs = 1e3 * seconds["hvdtrain"], 1e3 * seconds["nequip"]
        print(f"{label:<6}{ours:>9.1f} ms{theirs:>12.1f} ms{theirs / ours:>7.1f}×", flush=True)


if __name__ == "__main__":
    main()
