"""One rank's checks of Horovod's collectives and of the mixin: gpu_collectives.py cuda | cpu."""

import os
import sys
from pathlib import Path

import horovod.torch as hvd
import torch
from torch_runstats import RunningStats

import hvdtrain


def assert_equal(actual, expected):
    """The same values, on the same device."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_horovod(device):
    """Call Horovod directly, because the mixin leaves it out on one rank."""
    rank, size = hvd.rank(), hvd.size()
    for dtype in (torch.float32, torch.float64):
        ramp = torch.arange(250_000, dtype=dtype, device=device)
        # The factor makes the result differ from the input on one rank too, and runs Horovod's own CUDA kernel.
        total = hvd.allreduce(ramp + rank, op=hvd.Sum, postscale_factor=2.0)
        assert_equal(total, 2 * (size * ramp + sum(range(size))))
    shares = [torch.full((other + 2,), other + 1.0, device=device) for other in range(size)]
    assert_equal(hvd.allgather(shares[rank]), torch.cat(shares))
    assert_equal(hvd.broadcast(ramp + rank, size - 1), ramp + size - 1)


def check_mixin(ranks):
    device, rank, size = ranks.local_device, ranks.rank, ranks.world_size
    assert size == hvd.size()
    if device.type == "cuda":
        assert len(set(ranks.gather(device.index))) == size, "ranks share a GPU"

    model = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.constant_(model.weight, 5.0 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    ranks.distribute(model, optimizer)
    assert model.weight.item() == 5.0
    model(torch.full((1,), rank + 1.0, device=device)).sum().backward()
    optimizer.step()
    assert model.weight.item() == 5.0 - sum(range(size + 1))

    stats = RunningStats()
    stats.to(device=device)
    stats.accumulate_batch(torch.full((3, 1), rank + 1.0, device=device))
    mean = ranks.merge_stats(stats).current_result()
    assert mean.device == device
    assert abs(mean.item() - (size + 1) / 2) < 1e-6


def main(device_type):
    nccl_log = Path(f"nccl{os.getpid()}.log")
    os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(nccl_log)}
    if device_type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the mixin takes a GPU if it sees one
    ranks = hvdtrain.HorovodMixin()
    hvd.init()
    assert ranks.local_device.type == device_type
    check_horovod(ranks.local_device)
    check_mixin(ranks)
    if device_type == "cuda":  # without NCCL, Horovod gives the same results through host memory
        assert hvd.nccl_built()
        assert "NCCL INFO" in nccl_log.read_text()
    print("all checks passed", flush=True)
    hvd.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
