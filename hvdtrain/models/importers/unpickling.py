"""Reads a pickle as data.

Python's unpickler is not used, since a pickle is a program that tells it what to import and call. Here a name stays
text, and a call becomes a `Record` of what was asked for.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from hvdtrain.models.importers.refusals import UnreadableError

_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_PLAIN_DTYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}


@dataclass(eq=False, repr=False)
class Record:
    """A class or a function that a pickle names, or the object that calling it would have given."""

    name: str  # with its module
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # that were to be appended, or pairs that were to be set

    @property
    def short_name(self) -> str:
        """The name of the class or function, without its module."""
        return self.name.rpartition(".")[2]

    def __repr__(self) -> str:
        return f"<{self.name:.100}>"


def unpickle(stream: IO[bytes], stored: Callable[[Any], Any], rebuild: Callable[[Record], Any]) -> Any:
    """Return the value of a pickle, with a `Record` for each class, function and call in it.

    `stored` gives what lies outside the pickle. `rebuild` sees each record of a call, and may replace it.
    """
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks under each mark
    memo: dict[int, Any] = {}
    arrays: dict[Record, Any] = {}  # an array enters the memo before it has its values
    for opcode, argument, _ in pickletools.genops(stream):
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, below.pop()
        value: Any = argument
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(value)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "MARK":
                below.append(stack)
                stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if value is None else value] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                remembered = memo[value]
                if isinstance(remembered, Record):
                    remembered = arrays.get(remembered, remembered)
                stack.append(remembered)
            case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(marked)
            case "EMPTY_TUPLE" | "TUPLE":
                stack.append(tuple(marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop(stack, int(opcode.name[-1]))))
            case "EMPTY_DICT" | "DICT":
                stack.append(dict(_pairs(marked)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = _pop(stack, 1) if opcode.name == "APPEND" else marked
                if isinstance(stack[-1], Record):
                    stack[-1].items.extend(added)
                else:
                    stack[-1].extend(added)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(_pop(stack, 2) if opcode.name == "SETITEM" else marked)
                if isinstance(stack[-1], Record):
                    stack[-1].items.extend(pairs)
                else:
                    stack[-1].update(pairs)
            case "GLOBAL":
                stack.append(Record(value.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Record(".".join(_pop(stack, 2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, arguments, *_ = _pop(stack, len(opcode.stack_before))
                record = _rebuilt(Record(called.name, tuple(arguments)))
                stack.append(rebuild(record) if isinstance(record, Record) else record)
            case "BUILD":
                state = stack.pop()
                record = stack[-1]
                if isinstance(record, Record):
                    record.state = state
                    if record.name.endswith(".multiarray._reconstruct") and _is_plain(state[2]):
                        arrays[record] = _array(*state[1:])
                        stack[-1] = arrays[record]
            case "BINPERSID":
                stack.append(stored(stack.pop()))
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case name:
                raise UnreadableError(f"its pickle has the instruction {name}, which no model file needs")
    return stack.pop()


def _pop(stack: list[Any], count: int) -> list[Any]:
    """Remove the last `count` values from the stack, and return them in their order."""
    return [stack.pop() for _ in range(count)][::-1]


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    """Return the pairs in a list of alternating keys and values.

    A tuple is kept from being hashed, which takes for ever if it nests itself often enough.
    """
    keys = (Record("tuple", key) if isinstance(key, tuple) else key for key in flat[::2])
    return list(zip(keys, flat[1::2], strict=True))


def _rebuilt(record: Record) -> Any:
    """Return the plain value that a well-known call stands for, and any other record unchanged."""
    match record.name, record.arguments:
        case "collections.OrderedDict", ():
            return {}
        case "_codecs.encode", (str(text), "latin1"):  # bytes, in protocol 2
            return text.encode("latin1")
        case "__builtin__.bytes", ():
            return b""
        case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar", (dtype, data) if _is_plain(dtype):
            return _array((), dtype, False, data).item()
    return record


def _is_plain(dtype: Record) -> bool:
    """Return whether the record of a NumPy dtype is one of numbers, and so holds no objects."""
    code = dtype.arguments[0]
    return isinstance(code, str) and code in _PLAIN_DTYPES


def _array(shape: tuple[int, ...], dtype: Record, by_column: bool, data: bytes) -> np.ndarray:
    order = ">" if dtype.state[1] == ">" else "<"
    return np.frombuffer(data, order + dtype.arguments[0]).reshape(shape, order="F" if by_column else "C")
