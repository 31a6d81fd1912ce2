"""Two ranks, each on a pretended GPU, say where what they receive lands: on_own_gpu.py DATA OUTPUT."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from torch_runstats import RunningStats

import hvdtrain
from hvdtrain.distributed.mixin.reducer import HorovodReducer
from hvdtrain.kernels import choosing
from hvdtrain.training.state import TrainingState
from tests import samples
from tests.programs.pretend_gpus import pretend_gpus


class Average:
    """Keeps whatever it is given, as torch_ema does with the parameters that it has collected."""

    def __init__(self, value):
        self.state = {"value": value}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def devices(state):
    return sorted({str(leaf.device) for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)})


def stall(trainer):
    """Rank 1 answers on the CPU but its gradient never comes, as when NCCL hangs."""
    weights = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weights])
    trainer.distribute(optimizer)
    trainer.join_ranks(timeout=1)
    if trainer.rank == 1:
        HorovodReducer.start = lambda _: None
        HorovodReducer.finish = lambda _: time.sleep(600)
    optimizer.step()


def main(data, output):
    trainer = hvdtrain.HorovodMixin()
    values = torch.full((2, 1), 1.0 + trainer.rank, device=trainer.local_device)
    average = Average(values)
    trainer.broadcast_state(average)
    stats = RunningStats()
    stats.to(device=trainer.local_device)
    stats.accumulate_batch(values)
    mean = trainer.merge_stats(stats).current_result()
    landings = {
        "broadcast": [devices(average.state), average.state["value"].tolist()],
        "mean": [devices(mean), mean.item()],
    }

    restore = TrainingState.restore

    def watched(state, checkpoint):
        restore(state, checkpoint)
        landings["resumed"] = devices([part.state_dict() for part in (state.model, state.update)])

    TrainingState.restore = watched

    def unavailable(*_):
        raise choosing.KernelsUnavailable(f"GPU {trainer.rank} is only pretended.")

    choosing.TritonKernels = unavailable
    config = samples.config(data, output / "run", device="cuda")
    assert hvdtrain.train(config, ["training.max_time=0.001s"]).state == "stopped"
    hvdtrain.train(config)
    (output / f"{trainer.rank}.json").write_text(json.dumps(landings))
    return trainer


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # torch's compiler is imported on first use, and would ask the GPUs
    with pretend_gpus(2):
        ranks = main(*map(Path, sys.argv[1:]))
    stall(ranks)
