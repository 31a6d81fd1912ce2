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


def encode(state: Any, file_format: Format) -> bytes:
    """Return the content of a safetensors file that holds `state`, in the format's present version."""
    tensors: dict[str, Tensor] = {}
    tree = _flatten(state, "", tensors)
    metadata = {"format": file_format.name, "version": str(file_format.version), "state": json.dumps(tree)}
    metadata["sha256"] = _checksum(tensors, metadata)
    return safetensors.torch.save(tensors, metadata)


def decode(content: bytes, file_format: Format, to_device: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Return the state in the present version, on the CPU. `to_device` gets the tensors that were on a GPU."""
    try:
        tensors = safetensors.torch.load(content)
        metadata = _metadata(content)
    except Exception as error:  # safetensors and torch each have their own errors for a bad header
        raise DamagedError(f"it is cut short or is no safetensors file ({error})") from None
    if metadata.get("format") != file_format.name:
        raise DamagedError(f"it is no {file_format.name} file")
    stored_checksum = metadata.pop("sha256", None)
    if stored_checksum != _checksum(tensors, metadata):
        raise DamagedError("its checksum does not match its content")
    state = _restore(json.loads(metadata["state"]), tensors, to_device)
    return file_format.upgrade(state, int(metadata["version"]))


def _metadata(content: bytes) -> dict[str, str]:
    """Return the metadata in a safetensors header, which is JSON after its length in eight bytes.

    The library gives metadata only for a path, and these bytes may have come from another rank.
    """
    header_length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_length])
    return header.get("__metadata__", {})


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON, and move its tensors into `tensors`.

    Every JSON object is a tag with its content. Mappings become lists of pairs, so that keys keep their types.
    """
    if isinstance(value, Tensor | np.ndarray):
        while path in tensors:
            path += "'"
        tensor = torch.as_tensor(value).detach()
        tensors[path] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if isinstance(value, np.ndarray):
            return {"array": path}
        tag = "tensor" if tensor.is_cpu else "device_tensor"
        return {tag: path}
    prefix = f"{path}." if path else ""
    if isinstance(value, Mapping):
        pairs = []
        for key, item in value.items():
            pairs.append([_flatten(key, path, tensors), _flatten(item, f"{prefix}{key}", tensors)])
        tag = "counter" if isinstance(value, Counter) else "dict"
        return {tag: pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{prefix}{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"{path} is a {type(value).__name__}; state may hold tensors, numbers, text and containers")


def _restore(value: Any, tensors: Mapping[str, Tensor], to_device: Callable[[Tensor], Tensor]) -> Any:
    """Return the state that `_flatten` turned into `value` and `tensors`."""
    if isinstance(value, list):
        return [_restore(item, tensors, to_device) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "tensor":
            return tensors[content]
        case "device_tensor":
            return to_device(tensors[content])
        case "array":
            return tensors[content].numpy()
        case "tuple":
            return tuple(_restore(content, tensors, to_device))
    mapping = dict(_restore(content, tensors, to_device))
    return Counter(mapping) if tag == "counter" else mapping
