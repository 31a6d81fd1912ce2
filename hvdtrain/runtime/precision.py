"""torch's settings of precision. They belong to the whole process, so they are borrowed and then given back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class _SharedSetting(Generic[T]):
    """A setting of the process that threads can borrow.

    Threads that want the same value hold it together, and one that wants another waits for them. If each thread saved
    and restored the setting by itself, the first to finish would change it under the others.
    """

    def __init__(self, change: Callable[[T], Callable[[], None]]) -> None:
        """`change` sets a value, and returns a function that undoes that."""
        self._change = change
        self._turn = threading.Condition()
        self._holders: list[tuple[int, T]] = []  # each thread with its value, the latest last
        self._undo_stack: list[Callable[[], None]] = []

    @contextmanager
    def held(self, value: T) -> Iterator[None]:
        """Keep the setting at `value` inside this block. A thread may nest blocks with different values."""
        thread = threading.get_ident()
        with self._turn:
            self._turn.wait_for(lambda: self._is_free_for(thread, value))
            if not self._is_held_at(value):
                self._undo_stack.append(self._change(value))
            self._holders.append((thread, value))
        try:
            yield
        finally:
            with self._turn:
                places = [place for place, holder in enumerate(self._holders) if holder == (thread, value)]
                del self._holders[places[-1]]
                if not self._is_held_at(value):
                    undo = self._undo_stack.pop()
                    undo()
                self._turn.notify_all()

    def _is_free_for(self, thread: int, value: T) -> bool:
        return all(holder == thread or held_value == value for holder, held_value in self._holders)

    def _is_held_at(self, value: T) -> bool:
        if not self._holders:
            return False
        _, latest_value = self._holders[-1]
        return latest_value == value


def _set_default_dtype(dtype: torch.dtype) -> Callable[[], None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    return lambda: torch.set_default_dtype(previous)


class _Switch(NamedTuple):
    """An attribute under `torch.backends` that can allow TF32, and the value with which it does not."""

    backend: Any
    name: str
    off: bool | str

    def read(self) -> bool | str:
        return getattr(self.backend, self.name)

    def write(self, value: bool | str) -> None:
        if self.read() != value:
            setattr(self.backend, self.name, value)

    def restore(self, value: bool | str) -> None:
        # Reading a switch does not tell whether it inherited its value, so inheriting is tried first.
        if isinstance(value, str) and self.read() != value:
            setattr(self.backend, self.name, "none")
        self.write(value)


def _tf32_switches() -> list[_Switch]:
    """Return this torch's switches, with a parent before those that inherit from it."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # it came in torch 2.9
        return [_Switch(backends.cudnn, "allow_tf32", False)]
    owners = (backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    return [_Switch(owner, "fp32_precision", "ieee") for owner in owners]


def _switch_tf32_off(_: None) -> Callable[[], None]:
    """Forbid TF32 everywhere, and return a function that undoes that."""
    switches = _tf32_switches()
    previous_values = [switch.read() for switch in switches]
    for switch in switches:
        switch.write(switch.off)
    # This older setting comes last, since torch raises on reading it while the switches disagree with it.
    matmul_precision = torch.get_float32_matmul_precision()
    if matmul_precision != "highest":
        torch.set_float32_matmul_precision("highest")

    def undo() -> None:
        if matmul_precision != "highest":
            torch.set_float32_matmul_precision(matmul_precision)
        for switch, value in zip(switches, previous_values, strict=True):
            switch.restore(value)

    return undo


_default_dtype = _SharedSetting(_set_default_dtype)
_no_tf32 = _SharedSetting(_switch_tf32_off)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype inside this block, for networks that create tensors without naming one."""
    with _default_dtype.held(dtype):
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """Forbid TF32 inside this block. Its 10 bits make the energy rough, and NVIDIA's containers switch it on."""
    with _no_tf32.held(None):
        yield
