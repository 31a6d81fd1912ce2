"""Recording a function's launches as a CUDA graph. `cuda_graphs` decides when."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

Results = dict[str, Tensor]

_one_capture = threading.Lock()  # torch allows one at a time in a process


class Recorder:
    """A maker of CUDA graphs on one device. They share a memory pool, so each may overwrite the others' results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, work: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """Return a function that repeats the launches of `work`, and the tensors that they fill."""
        graph = torch.cuda.CUDAGraph()
        with _one_capture, torch.cuda.device(self._device):
            torch.cuda.synchronize()
            # A failed capture would leave its stream as the current one, if that were not also set out here.
            with torch.cuda.stream(self._stream):
                work()  # cuBLAS sets itself up for each stream, which it cannot do during a capture
                # Other threads go on pinning memory for batches, which the default mode forbids.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    results = work()
        return graph.replay, results
