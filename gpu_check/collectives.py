"""What each rank does under `horovodrun`. It writes its claims, and whether they hold, to rankN.json."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import horovod.torch as hvd
import torch
from torch_runstats import RunningStats

import hvdtrain

Claims = Iterator[tuple[str, bool]]


def horovod_claims(device: torch.device) -> Claims:
    """Horovod is called directly, because the mixin leaves it out on one rank."""
    rank, size = hvd.rank(), hvd.size()

    def same(actual: torch.Tensor, expected: torch.Tensor) -> bool:
        return actual.device == device and torch.equal(actual, expected)

    for dtype in (torch.float32, torch.float64):
        ramp = torch.arange(250_000, dtype=dtype, device=device)
        # The factor makes the result differ from the input on one rank too, and runs Horovod's own CUDA kernel.
        total = hvd.allreduce(ramp + rank, op=hvd.Sum, postscale_factor=2.0)
        yield f"an allreduce in {dtype} is right", same(total, 2 * (size * ramp + sum(range(size))))
    shares = [torch.full((other + 2,), other + 1.0, device=device) for other in range(size)]
    yield "an allgather of unequal shares is right", same(hvd.allgather(shares[rank]), torch.cat(shares))
    yield "a broadcast is right", same(hvd.broadcast(ramp + rank, size - 1), ramp + size - 1)


def mixin_claims(ranks: hvdtrain.HorovodMixin) -> Claims:
    device, rank, size = ranks.local_device, ranks.rank, ranks.world_size
    yield (
        "the mixin sees all ranks, each with its own device",
        size == hvd.size() and (device.type == "cpu" or len(set(ranks.gather(device.index))) == size),
    )
    model = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.constant_(model.weight, 5.0 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    ranks.distribute(model, optimizer)
    yield "the mixin gives all ranks the first one's weights", model.weight.item() == 5.0
    model(torch.full((1,), rank + 1.0, device=device)).sum().backward()
    optimizer.step()
    yield "the mixin's step sums the gradients", model.weight.item() == 5.0 - sum(range(size + 1))
    stats = RunningStats()
    stats.to(device=device)
    stats.accumulate_batch(torch.full((3, 1), rank + 1.0, device=device))
    mean = ranks.merge_stats(stats).current_result()
    right = mean.device == device and abs(mean.item() - (size + 1) / 2) < 1e-6
    yield "the mixin merges statistics on each rank's device", right


def main(kind: str) -> None:
    nccl_log = Path(f"nccl{os.getpid()}.log")
    os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(nccl_log)}
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the mixin takes a GPU if it sees one
    ranks = hvdtrain.HorovodMixin()
    hvd.init()
    claims = {f"the ranks compute on {kind}": ranks.local_device.type == kind}
    claims.update([*horovod_claims(ranks.local_device), *mixin_claims(ranks)])
    if kind == "cuda":
        # Without NCCL, Horovod gives the same results through host memory.
        nccl_said = nccl_log.read_text() if nccl_log.exists() else ""
        print(nccl_said)
        claims["Horovod was built with NCCL"] = bool(hvd.nccl_built())
        claims["NCCL's log shows that it was started"] = "NCCL INFO" in nccl_said
    Path(f"rank{hvd.rank()}.json").write_text(json.dumps(claims))
    hvd.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
