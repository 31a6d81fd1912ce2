"""Steps and an epoch beside the nequip package, with one thread for each process."""

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import util
from operator import itemgetter
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
import yaml
from torch import Tensor, nn

from benchmarks.harness import Config, Job, Options, records, start_training
from benchmarks.inputs import AS_NEQUIP, BPA, CUTOFF, MODELS, MPTRJ, data_file, model_m, real_path
from benchmarks.turns import Program, Tick, speed_ratio, take_turns
from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential
from hvdtrain.runtime.allocator import keep_freed_memory

ELEMENTS = ["H", "C", "N", "O"]
SAME_FORM = "hvdtrain in nequip's form"
DEFAULT_FORM = "hvdtrain in the default form"  # the only contender that is another function
EAGER = "nequip eager"
COMPILED = "nequip compiled"
SAME_ALLOCATOR = "nequip eager with hvdtrain's allocator settings"
OPEN_EQUIVARIANCE = "nequip with OpenEquivariance"


def eager_steps(options: Options) -> Iterator[str]:
    """An Adam step of S and M on five frames of 3BPA, beside nequip as it runs by default."""
    peers = [EAGER]
    if options.device == "cpu":
        peers.append(SAME_ALLOCATOR)
    elif util.find_spec("openequivariance"):
        peers.append(OPEN_EQUIVARIANCE)
    for config in _step_configs(options):
        difference = _largest_difference(config)
        if not difference < 1e-6:
            sys.exit(f"The two packages differ by {difference:.1e}, so their times cannot be compared.")
        yield f"{config['model']}: in float64, energies and forces differ from nequip's by {difference:.0e}"
        yield from _compare_steps(config, peers, options)


def compiled_steps(options: Options) -> Iterator[str]:
    """The same steps beside nequip with its model compiled by torch."""
    for config in _step_configs(options):
        yield from _compare_steps(config, [COMPILED], options)


def _step_configs(options: Options) -> list[Config]:
    config = {"data": real_path(BPA), "frames": options.size(5, quick=1), "device": options.device}
    if options.quick:
        return [config | {"model": "A tiny model", "shape": MODELS["S"] | {"layers": 2, "features": 8}}]
    return [config | {"model": name, "shape": shape} for name, shape in MODELS.items()]


def _compare_steps(config: Config, peers: Sequence[str], options: Options) -> Iterator[str]:
    contenders = {
        name: [Program(config | {"contender": name}, run_steps)] for name in (SAME_FORM, DEFAULT_FORM, *peers)
    }
    timings = take_turns(contenders, 6, options)
    for peer in peers:
        yield f"{config['model']}, {peer}: {timings[peer]}"
        for form in (SAME_FORM, DEFAULT_FORM):
            yield f"  {form}: {timings[form]}, {speed_ratio(timings[form], timings[peer])}"


def _largest_difference(config: Config) -> float:
    _, ours = _contender(SAME_FORM, config, torch.float64)
    _, theirs = _contender(EAGER, config, torch.float64)
    differences = [(actual - expected).flatten() for actual, expected in zip(ours(), theirs(), strict=True)]
    return torch.cat(differences).abs().max().item()


def run_steps(config: Config, tick: Tick) -> None:
    """Take steps with a loss that pulls every prediction towards one, since labels cost the same whatever they are."""
    if config["contender"] in (SAME_FORM, DEFAULT_FORM, SAME_ALLOCATOR):
        keep_freed_memory()
    module, predict = _contender(config["contender"], config, torch.float32)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4, fused=True)
    while True:
        tick()
        optimizer.zero_grad()
        loss = torch.stack([(values - 1).square().mean().double() for values in predict()]).sum()
        loss.backward(inputs=list(module.parameters()))
        optimizer.step()


def _contender(name: str, config: Config, dtype: torch.dtype) -> tuple[nn.Module, Callable[[], Sequence[Tensor]]]:
    """Return a module, and a function that gives its energies and forces on the frames."""
    from nequip.model import modify

    from benchmarks.nequip_peer import build_peer, copy_weights, peer_batch

    warnings.simplefilter("ignore")  # nequip's advice on settings that do not affect speed
    device = config["device"]
    frames = ase.io.read(config["data"], slice(config["frames"]))
    species = [np.array(list(map(ELEMENTS.index, frame.symbols))) for frame in frames]
    pairs = [find_pairs(frame.positions, frame.cell.array, frame.pbc, CUTOFF) for frame in frames]
    graph = Graph.join(species, pairs, dtype).map(lambda tensor: tensor.to(device))
    neighbours = 2 * len(graph.pair_vectors) / len(graph.species)
    settings = config["shape"] | {"dtype": dtype, "average_neighbours": neighbours}
    peer = build_peer(ELEMENTS, CUTOFF, compiled=name == COMPILED, **settings)
    if name in (SAME_FORM, DEFAULT_FORM):
        form = AS_NEQUIP if name == SAME_FORM else ModelConfig().model_dump(include=set(AS_NEQUIP))
        network = NequIP(ELEMENTS, CUTOFF, **settings, **form)
        if name == SAME_FORM:
            copy_weights(peer, network)
        potential = Potential(network, ELEMENTS, CUTOFF).to(device)
        network.use_kernels("fused")
        return potential, lambda: itemgetter("energy", "forces")(potential(graph))
    if name == OPEN_EQUIVARIANCE:
        peer = modify(peer, [{"modifier": "enable_OpenEquivariance"}])
    peer = peer.to(device)
    batch = {key: value.to(device) for key, value in peer_batch(frames, ELEMENTS, CUTOFF).items()}

    def predict() -> Sequence[Tensor]:
        result = peer(dict(batch))
        return result["total_energy"].flatten(), result["forces"]

    return peer, predict


def epoch(options: Options) -> Iterator[str]:
    """The training steps of an epoch of M on MPtrj and their memory, beside `nequip-train`, on two ranks each."""
    data = data_file(MPTRJ, options)
    job = start_training(model_m(data, 8, options, epochs=1, **AS_NEQUIP), options.folder / "hvdtrain", ranks=2)
    our_memory = job.finish()
    our_seconds = records(job.folder / "run", "train")[0]["seconds"]

    (options.folder / "config.yaml").write_text(yaml.safe_dump(nequip_train_config(data, options)))
    job = Job([Path(sys.executable).with_name("nequip-train"), "-cn", "config.yaml"], options.folder)
    their_memory = job.finish()
    their_seconds = max(map(float, re.findall(r"EPOCH (\d+\.\d+)", job.output())))
    yield f"hvdtrain {our_seconds:.1f} s, nequip {their_seconds:.1f} s: {their_seconds / our_seconds:.1f}×"
    yield f"Peak memory of a rank: hvdtrain {our_memory / 1e6:.0f} MB, nequip {their_memory / 1e6:.0f} MB"


def nequip_train_config(data: Path, options: Options) -> Config:
    """Return the config with which `nequip-train` trains M on these frames."""
    config = yaml.safe_load(Path(__file__).with_name("nequip_epoch.yaml").read_text())
    elements = set()
    for atoms in ase.io.iread(data):
        elements.update(atoms.symbols)
    return config | {"file": str(data), "elements": sorted(elements), "device": options.device}


def epoch_timer() -> Any:
    """Return the Lightning callback that nequip_epoch.yaml names."""
    from lightning import Callback

    class EpochTimer(Callback):
        def on_train_epoch_start(self, *_: Any) -> None:
            self.started = time.perf_counter()

        def on_train_epoch_end(self, *_: Any) -> None:
            print(f"EPOCH {time.perf_counter() - self.started}", flush=True)

    return EpochTimer()
