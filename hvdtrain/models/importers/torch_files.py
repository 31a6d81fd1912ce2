"""The archives of `torch.save`, TorchScript and `torch.package`, read without torch's loaders."""

import io
import math
import zipfile
from typing import Any

import torch
from torch import Tensor

from hvdtrain.models.importers.refusals import UnreadableError
from hvdtrain.models.importers.unpickling import Record, unpickle

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_MOST_INFLATION = 20  # torch compresses only source text, and weights would hardly shrink


class Archive:
    """A zip archive that torch wrote, whose members are named without their common folder."""

    def __init__(self, content: bytes) -> None:
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except zipfile.BadZipFile:
            raise UnreadableError("it is a zip archive that is cut short or damaged") from None
        # All members lie in one folder, which has the name that the file was first given.
        self._members = {member.filename.partition("/")[2]: member for member in self._zip.infolist()}
        self._storages: dict[str | int, Any] = {}
        size = sum(member.file_size for member in self._members.values())
        if size > _MOST_INFLATION * len(content) + 2**20:
            raise UnreadableError(f"its {len(content):,} bytes claim to unpack to {size:,}, which no weights do")
        if "byteorder" in self and self.read("byteorder") != b"little":
            raise UnreadableError("it was saved on a big-endian machine")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def read(self, name: str) -> bytes:
        member = self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableError("it is compressed in a way that torch does not write")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except zipfile.BadZipFile:
            raise UnreadableError(f"its part {name:.80} is damaged") from None

    def load(self, name: str = "data.pkl") -> Any:
        """Return the value of a pickle in the archive, with real tensors and with records for all other objects."""
        return unpickle(io.BytesIO(self.read(name)), self._stored, _rebuilt)

    def _stored(self, reference: tuple[Any, ...]) -> Any:
        """Return the storage that a pickle refers to, which is read only once."""
        match reference:
            case "storage", Record(short_name=storage_class), str() | int() as key, *_:
                if key not in self._storages:
                    name = f"data/{key}" if f"data/{key}" in self else f".data/{key}.storage"
                    self._storages[key] = _storage(storage_class, self.read(name))
                return self._storages[key]
        return Record("stored", tuple(reference))


def _storage(storage_class: str, data: bytes) -> Tensor | Record:
    """Return a storage's bytes as a vector, or only a record if its class is not one that we read."""
    if storage_class not in _DTYPES:
        return Record(storage_class)
    if not data:
        return torch.empty(0, dtype=_DTYPES[storage_class])
    return torch.frombuffer(bytearray(data), dtype=_DTYPES[storage_class])


def _rebuilt(record: Record) -> Any:
    """Return the tensor or storage that one of torch's calls stands for, and any other record unchanged."""
    match record.name, record.arguments:
        case "torch._utils._rebuild_tensor_v2", (Tensor() as storage, offset, shape, strides, *_):
            return _view(storage, offset, shape, strides)
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (tensor, *_):
            return tensor
        case "torch.storage._load_from_bytes", (bytes(content),):
            return _lone_storage(content)
    return record


def _view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Return a tensor that views a storage, once it is known to lie within it."""
    if len(shape) > 16 or not all(isinstance(n, int) and 0 <= n < 2**40 for n in (offset, *shape, *strides)):
        raise UnreadableError("a tensor in it has an impossible shape")
    count = math.prod(shape)
    if count == 0:
        return storage.new_empty(shape)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # A stride of zero repeats values, so a few bytes could stand for terabytes.
    if last >= len(storage) or count > max(len(storage), 4096):
        raise UnreadableError(f"a tensor of shape {tuple(shape)} in it has only {len(storage):,} values")
    return storage.as_strided(shape, strides, offset)


def _lone_storage(content: bytes) -> Tensor | Record:
    """Return a storage that a plain pickle holds as bytes.

    Those are five pickles, of which the fourth has the type, and then a count and the values.
    """
    stream = io.BytesIO(content)
    pickles = [unpickle(stream, tuple, lambda record: record) for _ in range(5)]
    return _storage(pickles[3][1].short_name, stream.read()[8:])


def generated_buffers(generated: bytes | tuple[str, bytes]) -> dict[str, Any]:
    """Return the buffers of a function that e3nn generated and stored as TorchScript or as a pickle."""
    form, content = ("torchscript", generated) if isinstance(generated, bytes) else generated
    if form == "torchscript":
        return Archive(content).load().state
    return unpickle(io.BytesIO(content), tuple, _rebuilt).arguments[0]["_buffers"]
