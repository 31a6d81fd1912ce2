"""The groups and arrays of an HDF5 file, without following it into other files or trusting the sizes it claims."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import USER_TEXT

_LARGEST_READ = 2**28  # bytes
_BLOCK = 2**24  # bytes
_BEST_COMPRESSION = 2000  # deflate reaches about half of this
_MOST_LINKS = 16  # in a row, as in HDF5 itself


class Group(Mapping[str, Any]):
    """Its members are Groups and h5py's datasets."""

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
        """The groups from this one down that have one of `names`. Links may lead to a group twice, or in a loop."""
        seen, waiting = set(), [iter([self])]
        while waiting:
            if (group := next(waiting[-1], None)) is None:
                waiting.pop()
            elif isinstance(group, Group) and (address := hash(group._group)) not in seen:
                seen.add(address)
                if any(name in group for name in names):
                    yield group
                else:
                    waiting.append(iter(group.values()))


def _follow(group: Any, name: str, links_left: list[int]) -> Any:
    """One step at a time, since the path of a soft link may pass through an external one."""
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
        member = member if step in ("", ".") else _follow(member, step, links_left)
    return member


def _elsewhere(name: str) -> FrameError:
    return FrameError(
        f"{name} is an external link or has its data in another file, which is never followed. Name that file "
        "itself, or copy its data in with `h5copy -f ext`."
    )


def whole(dataset: Any) -> Any:
    if dataset.nbytes > _LARGEST_READ:
        raise _too_large(dataset)
    return dataset[()]


def rows(dataset: Any) -> Iterator[np.ndarray]:
    """Read in blocks: each read costs as much as many rows."""
    if not dataset.shape:
        yield np.asarray(whole(dataset))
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
    counts = {dataset.name: len(dataset) if dataset.shape else 1 for dataset in datasets.values()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise FrameError(f"its arrays differ in their number of frames: {listed}. Write the file again.")
    return (dict(zip(datasets, row, strict=True)) for row in zip(*map(rows, datasets.values()), strict=True))


def words(values: Any) -> list[str]:
    return [item.decode(USER_TEXT) if isinstance(item, bytes) else str(item) for item in np.ravel(values).tolist()]


def stated_unit(dataset: Any) -> str | None:
    return next(iter(words(dataset.attrs["units"])), None) if "units" in dataset.attrs else None


def _too_large(dataset: Any) -> FrameError:
    return FrameError(
        f"{dataset.name} claims the shape {dataset.shape}, which is too large or was never written. Write the file "
        "again, in smaller groups."
    )
