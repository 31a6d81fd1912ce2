"""One Adam step on five 3BPA frames, in hvdtrain and in the nequip package, on one thread.

Each contender has its own process, as it would in use, and they take turns.
"""

import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from operator import itemgetter
from typing import Any

import ase.io
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common import AS_NEQUIP, CUTOFF, MODELS, data_file
from benchmarks.nequip_peer import build_peer, copy_weights, peer_batch
from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential
from hvdtrain.training.allocator import keep_freed_memory

ELEMENTS = ["H", "C", "N", "O"]
OURS, EAGER, COMPILED = "hvdtrain", "nequip eager", "nequip compiled"
DEFAULT_FORM = "hvdtrain, default form"  # another function than nequip's, unlike OURS
SAME_ALLOCATOR, OPEN_EQUIVARIANCE = "nequip eager, with hvdtrain's malloc settings", "nequip with OpenEquivariance"

Predict = Callable[[], Sequence[Tensor]]


def contender(name: str, model: str, dtype: torch.dtype, device: str) -> tuple[nn.Module, Predict]:
    """A module and its energies and forces on the frames. All but DEFAULT_FORM have the same weights."""
    warnings.simplefilter("ignore")  # nequip's advice on settings that do not affect speed
    frames = ase.io.read(data_file("3bpa"), ":5")
    species = [np.array([ELEMENTS.index(symbol) for symbol in frame.symbols]) for frame in frames]
    graph = Graph.join(species, [find_pairs(f.positions, f.cell.array, f.pbc, CUTOFF) for f in frames], dtype)
    settings = MODELS[model] | {"dtype": dtype, "average_neighbours": 2 * len(graph.pair_vectors) / len(graph.species)}
    peer = build_peer(ELEMENTS, CUTOFF, compiled=name == COMPILED, **settings)
    if name in (OURS, DEFAULT_FORM):
        form = AS_NEQUIP if name == OURS else ModelConfig().model_dump(include=set(AS_NEQUIP))
        network = NequIP(ELEMENTS, CUTOFF, **settings, **form)
        if name == OURS:
            copy_weights(peer, network)
        potential, graph = Potential(network, ELEMENTS, CUTOFF).to(device), graph.map(lambda tensor: tensor.to(device))
        network.use_kernels("fused")
        return potential, lambda: itemgetter("energy", "forces")(potential(graph))
    if name == OPEN_EQUIVARIANCE:
        from nequip.model import modify

        peer = modify(peer, [{"modifier": "enable_OpenEquivariance"}])
    peer, batch = (
        peer.to(device),
        {key: value.to(device) for key, value in peer_batch(frames, ELEMENTS, CUTOFF).items()},
    )
    return peer, lambda: [(result := peer(dict(batch)))["total_energy"].flatten(), result["forces"]]


def largest_difference(model: str, device: str) -> float:
    """Between the two packages' energies and forces in float64."""
    ours, theirs = (contender(name, model, torch.float64, device)[1]() for name in (OURS, EAGER))
    return max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))


def training_step(module: nn.Module, predict: Predict) -> Callable[[], float]:
    """Labels cost the same whatever they are, so the loss pulls every prediction towards one."""
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.stack([(values - 1).square().mean().double() for values in predict()]).sum()
        loss.backward(inputs=list(module.parameters()))
        optimizer.step()
        return loss.item()  # which also waits for a GPU

    return step


def _serve(connection: Connection, name: str, model: str, device: str) -> None:
    torch.set_num_threads(1)
    if name in (OURS, DEFAULT_FORM, SAME_ALLOCATOR):
        keep_freed_memory()
    step = training_step(*contender(name, model, torch.float32, device))
    while count := connection.recv():
        step()  # untimed: the others' turns have emptied the caches
        connection.send([_seconds(step) for _ in range(count)])


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_step_seconds(model: str, names: Sequence[str], device: str, rounds: int = 12) -> dict[str, float]:
    """Taking turns spreads a change in the machine's load over all."""
    context, connections = multiprocessing.get_context("spawn"), {}
    times: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        for name in names:
            connections[name], theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(theirs, name, model, device))).start()
            theirs.close()
            stack.callback(process.kill)
        for turn in range(rounds + 1):
            for name, connection in connections.items():
                connection.send(3)
                seconds = connection.recv()
                times[name] += seconds if turn else []  # the first turn compiles and warms up
    return {name: statistics.median(values) for name, values in times.items()}
