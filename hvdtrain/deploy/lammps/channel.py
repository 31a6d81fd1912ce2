"""A worker's socket to its rank of LAMMPS, and what it can ask that rank to do. cpp/worker.h is the other end."""

import json
import socket
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.runtime.exchange import Exchange

_SIZE = struct.Struct("q")
_BUFFER_BYTES = 1 << 20  # each write may switch processes, so an answer goes in one
_MOST_ROW_BYTES = 2048  # as in cpp/courier.h


class Channel:
    """Blocks of bytes in both directions, each after its size. LAMMPS's end of the socket closing raises EOFError."""

    def __init__(self, connection: socket.socket) -> None:
        self._reader = connection.makefile("rb")
        self._writer = connection.makefile("wb", _BUFFER_BYTES)
        self.rank = 0
        self.size = 1  # of this rank's partition

    def send(self, *blocks: str | np.ndarray) -> None:
        for block in blocks:
            content = block.encode(errors="surrogateescape") if isinstance(block, str) else block.tobytes()
            self._writer.write(_SIZE.pack(len(content)))
            self._writer.write(content)
        self._writer.flush()

    def receive(self, dtype: type[np.generic] | np.dtype) -> np.ndarray:
        size = self._reader.read(_SIZE.size)
        if len(size) < _SIZE.size:
            raise EOFError
        content = np.empty(_SIZE.unpack(size)[0], np.uint8)
        if self._reader.readinto(content.data) < len(content):
            raise EOFError
        return content.view(dtype)

    def receive_text(self) -> str:
        return self.receive(np.uint8).tobytes().decode(errors="surrogateescape")

    def receive_words(self) -> list[str]:
        return self.receive_text().split("\0")[:-1]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's JSON value. All ranks of the partition must call this together."""
        if self.size == 1:
            return [value]
        self.send("gather", json.dumps([self.rank, value]) + "\n")
        by_rank = dict(map(json.loads, self.receive_text().splitlines()))
        return [by_rank[rank] for rank in range(self.size)]


@dataclass(frozen=True)
class LammpsExchange(Exchange):
    """An exchange in which the rows travel through LAMMPS's own communication."""

    channel: Channel

    def to_borrowers(self, rows: Tensor) -> Tensor:
        return self._carried("lend", rows, self.borrowed)

    def to_owners(self, copies: Tensor) -> Tensor:
        return self._carried("return", copies, len(self.lent))

    def _carried(self, request: str, rows: Tensor, arriving: int) -> Tensor:
        table = rows.detach().flatten(1).cpu().numpy()
        step = _MOST_ROW_BYTES // table.itemsize
        parts = []
        for start in range(0, table.shape[1], step):
            part = table[:, start : start + step]
            self.channel.send(request, np.array([part.shape[1] * part.itemsize, part.itemsize]), part)
            parts.append(self.channel.receive(part.dtype).reshape(arriving, part.shape[1]))
        arrived = parts[0] if len(parts) == 1 else np.hstack(parts)
        return torch.from_numpy(arrived).to(rows.device).view(arriving, *rows.shape[1:])
