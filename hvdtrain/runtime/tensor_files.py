"""Nested state as safetensors bytes: with a version and a checksum, and without pickle.

Tensors are stored under their dotted paths. The rest of the tree is JSON in the file's metadata.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hvdtrain.runtime.formats import Format


class DamagedError(Exception):
    """The bytes are cut short, altered, or were never ours."""


def encode(state: Any, kind: Format) -> bytes:
    tensors: dict[str, Tensor] = {}
    metadata = {"format": kind.name, "version": str(kind.version), "state": json.dumps(_flatten(state, "", tensors))}
    return safetensors.torch.save(tensors, metadata | {"sha256": _checksum(tensors, metadata)})


def decode(content: bytes, kind: Format, place: Callable[[Tensor], Tensor] | None = None) -> Any:
    """The state in the present version, on the CPU. `place` is applied to the tensors that were on an accelerator."""
    try:
        tensors = safetensors.torch.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__", {})
    except Exception as error:  # safetensors and torch each have their own errors for a bad header
        raise DamagedError(f"it is cut short or is no safetensors file ({error})") from None
    if metadata.get("format") != kind.name:
        raise DamagedError(f"it is no {kind.name} file")
    if metadata.pop("sha256", None) != _checksum(tensors, metadata):
        raise DamagedError("its checksum does not match its content")
    state = _restore(json.loads(metadata["state"]), tensors, place or (lambda tensor: tensor))
    return kind.upgrade(state, int(metadata["version"]))


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON in which every object is a tag: mappings become lists of pairs, so keys keep their types."""
    if isinstance(value, Tensor | np.ndarray):
        while path in tensors:
            path += "'"
        tensor = torch.as_tensor(value).detach()
        tensors[path] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        tag = "array" if isinstance(value, np.ndarray) else "tensor" if tensor.is_cpu else "device_tensor"
        return {tag: path}
    prefix = f"{path}." if path else ""
    if isinstance(value, Mapping):
        pairs = [[_flatten(k, path, tensors), _flatten(v, f"{prefix}{k}", tensors)] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{prefix}{place}", tensors) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"{path} is a {type(value).__name__}; state may hold tensors, numbers, text and containers")


def _restore(value: Any, tensors: Mapping[str, Tensor], place: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list):
        return [_restore(item, tensors, place) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "tensor":
            return tensors[content]
        case "device_tensor":
            return place(tensors[content])
        case "array":
            return tensors[content].numpy()
        case "tuple":
            return tuple(_restore(content, tensors, place))
    mapping = dict(_restore(content, tensors, place))
    return Counter(mapping) if tag == "counter" else mapping
