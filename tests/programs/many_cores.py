"""A rank on a node that seems to have eight cores says what it was given."""

import os
from unittest import mock

import torch

import hvdtrain

with mock.patch("os.sched_getaffinity", return_value=range(8)), mock.patch("psutil.cpu_count", return_value=8):
    hvdtrain.HorovodMixin()
print(f"threads {torch.get_num_threads()}, NCCL on {os.environ['NCCL_SOCKET_IFNAME']}\n", end="")
torch.optim.SGD([torch.zeros(1)]).step()
