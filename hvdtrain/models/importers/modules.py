"""Looking into the record of a pickled torch module."""

from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor

from hvdtrain.kernels.layout import SILU_GAIN, TANH_GAIN
from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError
from hvdtrain.models.importers.torch_files import generated_buffers
from hvdtrain.models.importers.unpickling import Record

_MOST_MODULES = 20_000
_GAINS = {"silu": SILU_GAIN, "tanh": TANH_GAIN}


def attributes(module: Record) -> dict[str, Any]:
    return module.state if isinstance(module.state, dict) else {}


def children(module: Record) -> dict[str, Record]:
    return {name: child for name, child in attributes(module).get("_modules", {}).items() if child is not None}


def submodule(module: Record, path: str) -> Record:
    for name in path.split("."):
        module = children(module)[name]
    return module


def submodules(module: Record) -> Iterator[tuple[str, Record]]:
    """Itself and all those inside it, each with the prefix of its tensors' names."""
    pending = [("", module)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return
        prefix, own = pending.pop()
        if len(prefix) > 1000 or len(pending) > _MOST_MODULES:
            break
        yield prefix, own
        pending += [(f"{prefix}{name}.", child) for name, child in reversed(children(own).items())]
    raise UnreadableError("its modules contain each other without end")


def module_tensors(module: Record, product: str) -> dict[str, Tensor]:
    """Parameters and buffers by their dotted names. e3nn's tensor products, which are the modules named `product`,
    keep their coefficients inside generated code."""
    tensors: dict[str, Tensor] = {}
    for prefix, own in submodules(module):
        found = attributes(own).get("_parameters", {}) | attributes(own).get("_buffers", {})
        if prefix.endswith(f".{product}."):
            buffers = generated_buffers(own.state["__codegen__"]["_compiled_main_left_right"])
            found |= {f"_compiled_main_left_right.{k}": v for k, v in buffers.items() if k.startswith("_w3j_")}
        tensors |= {prefix + name: tensor for name, tensor in found.items() if tensor is not None}
    return tensors


def require_known_blocks(module: Record, known: Container[str]) -> None:
    for prefix, own in submodules(module):
        if own.kind not in known:
            raise UnsupportedError(f"the block {own.kind:.80} ({prefix.rstrip('.') or 'the whole model':.120})")
        if attributes(own).get("_forward_hooks") or attributes(own).get("_forward_pre_hooks"):
            raise UnsupportedError(f"a hook on the block {own.kind}")


def require_activation(scaled: Record, name: str) -> None:
    """`scaled` is e3nn's wrapper, which multiplies a function by a gain."""
    function = children(scaled).get("f") or scaled.state["f"]
    # Pickle gives torch's compiled functions as a call of getattr.
    found = function.arguments[1] if function.kind == "getattr" else function.kind
    if found.lower() != name:
        raise UnsupportedError(f"the activation {found:.80} in place of {name}")
    if abs(scaled.state["cst"] - _GAINS[name]) > 1e-9:
        raise UnsupportedError(f"a gain of {scaled.state['cst']} after {name}")
