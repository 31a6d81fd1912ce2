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
    """Yield the module and all those inside it, each with the prefix of its tensors' names."""
    pending = [("", module)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return
        prefix, block = pending.pop()
        if len(prefix) > 1000 or len(pending) > _MOST_MODULES:
            break
        yield prefix, block
        pending += [(f"{prefix}{name}.", child) for name, child in reversed(children(block).items())]
    raise UnreadableError("its modules contain each other without end")


def module_tensors(module: Record, product: str) -> dict[str, Tensor]:
    """Return the parameters and buffers of a module by their dotted names.

    e3nn's tensor products, which are the modules named `product`, keep their coefficients inside generated code.
    """
    tensors: dict[str, Tensor] = {}
    for prefix, block in submodules(module):
        members = attributes(block).get("_parameters", {}) | attributes(block).get("_buffers", {})
        if prefix.endswith(f".{product}."):
            buffers = generated_buffers(block.state["__codegen__"]["_compiled_main_left_right"])
            for name, tensor in buffers.items():
                if name.startswith("_w3j_"):
                    members[f"_compiled_main_left_right.{name}"] = tensor
        tensors |= {prefix + name: tensor for name, tensor in members.items() if tensor is not None}
    return tensors


def require_known_blocks(module: Record, known: Container[str]) -> None:
    """Refuse a module that has a block of an unknown class or with a hook, since either could do anything."""
    for prefix, block in submodules(module):
        if block.short_name not in known:
            raise UnsupportedError(f"the block {block.short_name:.80} ({prefix.rstrip('.') or 'the whole model':.120})")
        if attributes(block).get("_forward_hooks") or attributes(block).get("_forward_pre_hooks"):
            raise UnsupportedError(f"a hook on the block {block.short_name}")


def require_activation(scaled: Record, name: str) -> None:
    """Refuse e3nn's wrapper of an activation unless it holds the function `name`, with its usual gain."""
    function = children(scaled).get("f") or scaled.state["f"]
    # Pickle gives torch's compiled functions as a call of getattr.
    actual = function.arguments[1] if function.short_name == "getattr" else function.short_name
    if actual.lower() != name:
        raise UnsupportedError(f"the activation {actual:.80} in place of {name}")
    if abs(scaled.state["cst"] - _GAINS[name]) > 1e-9:
        raise UnsupportedError(f"a gain of {scaled.state['cst']} after {name}")
