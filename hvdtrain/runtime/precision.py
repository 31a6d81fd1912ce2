"""torch's settings of precision. They belong to the whole process, so they are borrowed and then given back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class _SharedSetting(Generic[T]):
    """Threads that want the same value hold it together, and one that wants another waits for them.

    If each thread saved and restored the setting by itself, the first to finish would change it under the others.
    """

    def __init__(self, change: Callable[[T], Callable[[], None]]) -> None:
        """`change` sets a value, and returns a function that undoes that."""
        self._change = change
        self._turn = threading.Condition()
        self._holders: list[tuple[int, T]] = []
        self._undo: list[Callable[[], None]] = []

    @contextmanager
    def held(self, value: T) -> Iterator[None]:
        thread = threading.get_ident()
        with self._turn:
            self._turn.wait_for(lambda: all(owner == thread or held == value for owner, held in self._holders))
            if not self._holders or self._holders[-1][1] != value:
                self._undo.append(self._change(value))
            self._holders.append((thread, value))
        try:
            yield
        finally:
            with self._turn:
                del self._holders[-1 - self._holders[::-1].index((thread, value))]
                if not self._holders or self._holders[-1][1] != value:
                    self._undo.pop()()
                self._turn.notify_all()


def _set_default_dtype(dtype: torch.dtype) -> Callable[[], None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    return lambda: torch.set_default_dtype(previous)


def _switch_tf32_off(_: None) -> Callable[[], None]:
    """torch 2.9 added a switch for each operation, and raises if those disagree with the older one for products."""
    backends: Any = torch.backends
    switches: list[tuple[Any, str, Any]] = [(backends.cudnn, "allow_tf32", False)]
    if hasattr(backends, "fp32_precision"):  # a parent comes before those that inherit from it
        owners = (backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
        switches = [(owner, "fp32_precision", "ieee") for owner in owners]
    before = [getattr(owner, name) for owner, name, _ in switches]
    for owner, name, off in switches:
        if getattr(owner, name) != off:
            setattr(owner, name, off)
    if (products := torch.get_float32_matmul_precision()) != "highest":
        torch.set_float32_matmul_precision("highest")

    def undo() -> None:
        if products != "highest":
            torch.set_float32_matmul_precision(products)
        for (owner, name, _), value in zip(switches, before, strict=True):
            # Reading a switch does not tell whether it inherited its value, so inheriting is tried first.
            for attempt in ("none", value) if isinstance(value, str) else (value,):
                if getattr(owner, name) != value:
                    setattr(owner, name, attempt)

    return undo


_default_dtype = _SharedSetting(_set_default_dtype)
_no_tf32 = _SharedSetting(_switch_tf32_off)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Other people's networks create tensors without naming a dtype."""
    with _default_dtype.held(dtype):
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """TF32 keeps 10 bits of a mantissa, which makes the energy rough. NVIDIA's containers switch it on."""
    with _no_tf32.held(None):
        yield
