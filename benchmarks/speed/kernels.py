"""Small and large training steps of the default model on synthetic crystals, as `make gpu-check` times them."""

import gc
import sys
from collections.abc import Callable, Iterator
from unittest import mock

import ase.io
import numpy as np
import torch
from ase import Atoms
from torch import profiler

import hvdtrain
from benchmarks.harness import Options, after_each_update, spread
from benchmarks.turns import finished_time
from hvdtrain import cli

_SKIPPED_STEPS, _PROFILED_STEPS = 3, 3


def fused_and_plain(options: Options) -> Iterator[str]:
    """Whole steps with the fused kernels and with plain torch, and whether CUDA graphs served them."""
    for batch in _batches(options):
        for kernels in ("fused", "torch"):
            yield _time_steps(batch, kernels, options)


def _time_steps(batch: list[Atoms], kernels: str, options: Options) -> str:
    on_gpu = options.device == "cuda"
    warm_up, timed = (5, 30) if on_gpu else (2, 3)  # a large plain step takes seconds on a CPU
    ends = []

    def clock() -> None:
        if on_gpu and not ends:  # what earlier runs left behind is no part of this one's peak
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        ends.append(finished_time())

    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        _train(batch, kernels, warm_up + timed, clock, options)
    if len(ends) != warm_up + timed:
        sys.exit("A step was skipped, because its gradient was not finite.")
    seconds = np.diff(ends)[-timed:]
    atoms = sum(map(len, batch))
    line = f"{atoms} atoms, {kernels}: {spread(1e3 * seconds, '.1f', ' ms')}, {atoms / np.median(seconds):.0f} atoms/s"
    if not on_gpu:
        return line
    launching = "CUDA graphs" if replay.call_count > 1 else "plain launches"  # the first replay is only a comparison
    return f"{line}, {launching}, {torch.cuda.max_memory_allocated() / 1e6:.0f} MB"


def profile(options: Options) -> Iterator[str]:
    """The costliest operations of fused steps. With --output, their timelines are kept for Perfetto."""
    activities = [profiler.ProfilerActivity.CPU]
    measure = "self_cpu_time_total"
    if options.device == "cuda":
        activities.append(profiler.ProfilerActivity.CUDA)
        measure = "self_device_time_total"
    schedule = profiler.schedule(wait=_SKIPPED_STEPS - 1, warmup=1, active=_PROFILED_STEPS, repeat=1)
    for size, batch in zip(("small", "large"), _batches(options), strict=True):
        with profiler.profile(activities=activities, schedule=schedule) as recording:
            _train(batch, "fused", _SKIPPED_STEPS + _PROFILED_STEPS, recording.step, options)
        recording.export_chrome_trace(str(options.folder / f"trace-{size}.json.gz"))
        events = recording.key_averages()
        if not any(getattr(event, measure) > 0 for event in events):
            sys.exit(f"The profiler saw no work on {options.device}.")
        yield f"{_PROFILED_STEPS} steps of {sum(map(len, batch))} atoms, whose timeline is trace-{size}.json.gz:"
        yield from events.table(sort_by=measure, row_limit=15, max_name_column_width=45).splitlines()


def _batches(options: Options) -> tuple[list[Atoms], list[Atoms]]:
    """Return ten Cu-Au cells of `hvdtrain init`, and eight supercells of 256 atoms whose labels follow from theirs."""
    if cli.main(["init", str(options.folder / "example")]):
        sys.exit(1)
    frames = ase.io.read(options.folder / "example/train.xyz", ":")
    cells = [frame for frame in frames if len(frame) == 16][:8]
    repeats = options.size((2, 2, 4), quick=(1, 1, 1))
    copies = np.prod(repeats)
    supercells = []
    for cell in cells:
        atoms = cell.repeat(repeats)
        atoms.info |= {"energy": copies * cell.get_potential_energy(), "stress": cell.get_stress()}
        atoms.arrays["forces"] = np.tile(cell.get_forces(), (copies, 1))
        supercells.append(atoms)
    return frames[:10], supercells


def _train(batch: list[Atoms], kernels: str, steps: int, after_step: Callable[[], None], options: Options) -> None:
    """Take that many steps in one epoch, so that nothing is saved between them."""
    name = f"{kernels}-{sum(map(len, batch))}"
    ase.io.write(options.folder / f"{name}.xyz", batch * steps)
    config = {
        "output": options.folder / name,
        "device": options.device,
        "data": {"train": options.folder / f"{name}.xyz", "validation": 0},
        "model": {"kernels": kernels},
        "loss": {"stress": 10.0},
        "training": {"batch_size": len(batch), "epochs": 1},
    }
    with after_each_update(after_step):
        hvdtrain.train(config)
