"""Recording a function's launches as a CUDA graph. `cuda_graphs` decides when."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

Results = dict[str, Tensor]

_one_capture = threading.Lock()  # torch allows one at a time in a process
# Relative to a result's largest value, and absolute. Atomic additions round differently in every call.
_TOLERANCES = {torch.float32: (1e-3, 1e-5), torch.float64: (1e-9, 1e-12)}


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


def require_same_results(replayed: Results, expected: Results, dtype: torch.dtype) -> None:
    """Raise an error unless a replay has given the results of the plain call, as far as `dtype` allows."""
    relative, absolute = _TOLERANCES[dtype]
    for name, values in replayed.items():
        error = float((values - expected[name]).abs().max())
        if not error <= relative * float(expected[name].abs().max()) + absolute:
            raise ArithmeticError(f"a replay differs from the plain call by {error:.1e} in the {name}")
