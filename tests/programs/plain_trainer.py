"""The mixin on a trainer that knows nothing of hvdtrain: plain_trainer.py OUTPUT."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch_runstats import Reduction, RunningStats

import hvdtrain
from hvdtrain.distributed.engine import import_horovod
from hvdtrain.distributed.failures import describe
from tests.programs import careless_loops

STEPS = 8
SAMPLES = torch.randn(200, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
BINS = torch.tensor([0, 0, 1, 0, 4])  # only the last sample's rank has five bins


class PlainTrainer:
    def __init__(self, seed):
        torch.manual_seed(seed)
        layers = {name: torch.nn.Linear(3, 1, dtype=torch.float64) for name in ("all", "rare", "never")}
        self.model = torch.nn.ModuleDict(layers)
        self.model.register_buffer("offset", torch.randn(1, dtype=torch.float64))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (1 + seed), weight_decay=0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [4 + seed])
        self.ema = torch.optim.swa_utils.AveragedModel(self.model)
        for _ in range(1 + seed):  # so that there is state, and it differs
            self.backward(0, range(5))
            self.optimizer.step()

    def backward(self, step, samples):
        self.optimizer.zero_grad()
        for sample in samples:  # one pass each, so ranks make different numbers of passes
            layer = self.model["rare" if sample == 0 and step % 2 else "all"]
            (layer(SAMPLES[step, sample]) - self.model.offset).square().sum().backward()

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)
        self.optimizer.step()
        self.schedule.step()
        self.ema.update_parameters(self.model)

    def state(self):
        parts = {"model": self.model, "ema": self.ema, "optimizer": self.optimizer}
        states = {name: part.state_dict() for name, part in parts.items()}
        return json.loads(json.dumps(states, default=torch.Tensor.tolist))


class ParallelTrainer(hvdtrain.HorovodMixin, PlainTrainer):
    pass


def described_errors(rank):
    """Of a real collective that fails, and of the same kind of exception with NCCL's words."""
    try:
        import_horovod().allreduce(torch.zeros(1 + rank), name="unequal")
    except Exception as error:
        return [describe(error), describe(type(error)(RuntimeError("ncclCommInitRank failed: unhandled system error")))]


def main(output):
    trainer = ParallelTrainer(seed=0)
    PlainTrainer.__init__(trainer, seed=trainer.rank)
    result = {"threads": torch.get_num_threads(), "before": trainer.state()}
    with careless_loops.recorded_warnings() as result["bare"]:
        PlainTrainer(seed=20)  # takes 21 steps
    result["other seeds"] = careless_loops.sampled_steps(seed=trainer.rank // 2)
    result["undistributed"] = careless_loops.sampled_steps(seed=0)
    trainer.distribute(trainer.model, trainer.optimizer, trainer.schedule, trainer.ema)
    result["broadcast"] = trainer.state()

    with careless_loops.recorded_warnings() as result["warnings"]:
        for step in range(STEPS):
            trainer.backward(step, trainer.share(np.ones(2 if step < 4 else 5)))  # at first, a rank is idle
            trainer.reduce_gradients(trainer.optimizer)
            trainer.update()
    result["trained"] = trainer.state()

    stats = RunningStats(dim=(3,), reduction=Reduction.RMS)
    stats.to(dtype=torch.float64)
    mine = trainer.share(np.ones(5))
    for batch in SAMPLES:
        stats.accumulate_batch(batch[mine], accumulate_by=BINS[mine])
        trainer.merge_stats(stats)
    result["rms"] = [trainer.merge_stats(stats).current_result().tolist() for _ in range(2)]
    scripts = careless_loops.RIGHT | careless_loops.WRONG
    result["loops"] = {name: careless_loops.run(trainer, script) for name, script in scripts.items()}
    result["changed parameters"] = careless_loops.step_after_changes(trainer)
    result["gathered"] = careless_loops.gathered(trainer)
    result["errors"] = described_errors(trainer.rank)
    result["environment"] = [os.environ.get(name) for name in ("NCCL_SOCKET_IFNAME", "HOROVOD_ENABLE_ASYNC_COMPLETION")]
    (output / f"{trainer.rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
