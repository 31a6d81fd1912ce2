"""An allreduce with one rank on each of some devices: horovodrun -np N python -m ... DEVICE...

It calls Horovod directly, because hvdtrain leaves Horovod out on one rank, and one GPU is enough to start NCCL.
"""

import sys

import torch

from hvdtrain.distributed.engine import import_horovod
from hvdtrain.runtime.errors import show

SUCCESS_MESSAGE = "The allreduce gave the right sum on all"


def main(devices: list[str]) -> None:
    """Sum a tensor with each rank on its device, and print that it worked if all ranks got the right sum."""
    hvd = import_horovod()
    hvd.init()
    device = torch.device(devices[hvd.rank()])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The factor runs one of Horovod's own CUDA kernels, which must have been compiled for this GPU.
    total = hvd.allreduce(torch.full((1000,), hvd.rank() + 1.0, device=device), op=hvd.Sum, postscale_factor=2.0)
    expected = 2 * sum(range(hvd.size() + 1))
    is_right = bool((total == expected).all())
    verdicts = hvd.allgather(torch.tensor([is_right], dtype=torch.int32))
    if not verdicts.all():
        raise ArithmeticError("The allreduce gave a wrong sum.")
    print(f"{SUCCESS_MESSAGE} {hvd.size()} ranks.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Exception as error:
        show(" ".join(str(error).split()))
        sys.exit(1)
