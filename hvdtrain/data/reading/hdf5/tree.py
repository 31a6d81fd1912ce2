"""The groups and arrays of an HDF5 file, without following it into other files or trusting the sizes it claims."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import decoded

_LARGEST_READ = 2**28  # bytes
_BLOCK = 2**24  # bytes
_BEST_COMPRESSION = 2000  # deflate reaches about half of this
_MOST_LINKS = 16  # in a row, as in HDF5 itself


class Group(Mapping[str, Any]):
    """A group of an HDF5 file, whose members are Groups and h5py's datasets."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def name(self) -> str:
        return self._group.name

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, name: object) -> bool:
        return self._group.id.links.exists(str(name).encode())

    def __getitem__(self, name: str) -> Any:
        import h5py

        member = _follow(self._group, name, [_MOST_LINKS])
        if isinstance(member, h5py.Group):
            return Group(member)
        if isinstance(member, h5py.Dataset) and (member.is_virtual or member.external):
            raise _elsewhere(member.name)
        return member

    def holding(self, *names: str) -> Iterator["Group"]:
        """Yield the groups from this one down that have one of `names`, depth first, without looking inside them."""
        seen = set()  # links may lead to a group twice, or in a loop
        waiting = [iter([self])]
        while waiting:
            member = next(waiting[-1], None)
            if member is None:
                waiting.pop()
                continue
            if not isinstance(member, Group) or hash(member._group) in seen:
                continue
            seen.add(hash(member._group))
            if any(name in member for name in names):
                yield member
            else:
                waiting.append(iter(member.values()))


def _follow(group: Any, name: str, links_left: list[int]) -> Any:
    """Return a group's member. A soft link is followed a step at a time, as it may pass through an external one.

    `links_left` holds one number, which all steps count down together.
    """
    import h5py

    link = group.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink):
        raise _elsewhere(f"{group.name.rstrip('/')}/{name}")
    if not isinstance(link, h5py.SoftLink):
        return group[name]
    links_left[0] -= 1
    if links_left[0] < 0:
        raise FrameError(f"the links at {name} form a loop. Write the file again without them.")
    member = group["/"] if link.path.startswith("/") else group
    for step in link.path.split("/"):
        if step not in ("", "."):
            member = _follow(member, step, links_left)
    return member


def _elsewhere(name: str) -> FrameError:
    return FrameError(
        f"{name} is an external link or has its data in another file, which is never followed. Name that file "
        "itself, or copy its data in with `h5copy -f ext`."
    )


def read_all(dataset: Any) -> Any:
    """Return all of a dataset, unless it is too large."""
    if dataset.nbytes > _LARGEST_READ:
        raise _too_large(dataset)
    return dataset[()]


def rows(dataset: Any) -> Iterator[np.ndarray]:
    """Yield a dataset's parts along its first axis. A read costs as much as many rows, so it reads blocks."""
    if not dataset.shape:
        yield np.asarray(read_all(dataset))
        return
    row_bytes = max(1, math.prod(dataset.shape[1:])) * dataset.dtype.itemsize
    # HDF5 makes up whatever was never written, so a small file can claim any number of rows.
    plausible = _BLOCK + _BEST_COMPRESSION * dataset.id.get_storage_size()
    if row_bytes > _LARGEST_READ or row_bytes * len(dataset) > plausible:
        raise _too_large(dataset)
    step = max(1, _BLOCK // row_bytes)
    for start in range(0, len(dataset), step):
        yield from dataset[start : start + step]


def rows_together(datasets: Mapping[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    """Return each frame's row of all these datasets, which must have the same number of rows."""
    counts = {dataset.name: len(dataset) if dataset.shape else 1 for dataset in datasets.values()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise FrameError(f"its arrays differ in their number of frames: {listed}. Write the file again.")
    streams = [rows(dataset) for dataset in datasets.values()]
    return (dict(zip(datasets, row, strict=True)) for row in zip(*streams, strict=True))


def words(values: Any) -> list[str]:
    """Return an array or a single value as a list of texts."""
    return [decoded(item) if isinstance(item, bytes) else str(item) for item in np.ravel(values).tolist()]


def stated_unit(dataset: Any) -> str | None:
    """Return the unit in a dataset's attribute `units`, if it has one."""
    units = words(dataset.attrs.get("units", []))
    return units[0] if units else None


def _too_large(dataset: Any) -> FrameError:
    return FrameError(
        f"{dataset.name} claims the shape {dataset.shape}, which is too large or was never written. Write the file "
        "again, in smaller groups."
    )
