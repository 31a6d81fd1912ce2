"""Finding the trajectories among frames: runs of MD or relaxation steps, of which each resembles the next.

Few formats say whether frames are steps, so the geometry decides.
"""

import numpy as np

from hvdtrain.data.store.prepared import FrameSet

# Distances between two frames are the root mean square of the atoms' displacements, in Å.
_LONGEST_STEP = 0.5  # beyond it, a frame tells little about the next
_SHORT_STEP = 0.05  # below it, frames are near copies, whatever made them
_DRIFT = 1.3  # how many steps' length a trajectory gets from its start; independent rattles of one structure stay at 1
_ATOMS_PER_CHUNK = 500_000


def trajectory_starts(frames: FrameSet) -> np.ndarray:
    """Return for each frame whether it starts a trajectory. A frame that belongs to none is one of a single step."""
    steps = np.full(len(frames), np.inf)  # from the frame before
    followers = np.flatnonzero(_may_follow(frames)) + 1
    steps[followers] = _distances(frames[followers - 1], frames[followers])
    is_start = steps > _LONGEST_STEP

    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(frames))
    has_steps = lengths > 1
    starts, lengths = starts[has_steps], lengths[has_steps]
    # Several later frames are tried, since a vibration comes back to where it began.
    probes = [starts + np.ceil(share * (lengths - 1)).astype(int) for share in (0.4, 0.7, 1.0)]
    drifts = np.median([_distances(frames[starts], frames[probe]) for probe in probes], axis=0)
    for start, length, drift in zip(starts, lengths, drifts, strict=True):
        step = np.median(steps[start + 1 : start + length])
        if step > _SHORT_STEP and drift < _DRIFT * step:
            is_start[start : start + length] = True
    return is_start


def _may_follow(frames: FrameSet) -> np.ndarray:
    """Return for each frame but the first whether it could be the step after the frame before."""
    store = frames.store
    files = store.file_of(frames.rows)
    is_alone_in_file = np.diff(store.file_starts)[files] == 1  # steps are often recomputed one by one
    may_follow = (np.diff(files) == 0) | (is_alone_in_file[:-1] & is_alone_in_file[1:])
    for values in (frames.column("atoms"), frames.column("config_type"), store.head_of(frames.rows)):
        may_follow &= np.diff(values) == 0
    return may_follow


def _distances(earlier: FrameSet, later: FrameSet) -> np.ndarray:
    """Return the distance between the two frames of each pair of equal size, or infinity if their elements differ."""
    chunk_of_frame = np.cumsum(later.column("atoms"), dtype=np.int64) // _ATOMS_PER_CHUNK
    chunks = np.split(np.arange(len(later)), np.flatnonzero(np.diff(chunk_of_frame)) + 1)
    parts = [_distances_in_memory(earlier[chunk], later[chunk]) for chunk in chunks if len(chunk)]
    return np.concatenate([np.zeros(0), *parts])


def _distances_in_memory(earlier: FrameSet, later: FrameSet) -> np.ndarray:
    store = later.store
    sizes = later.column("atoms")
    before, after = store.atom_rows(earlier.rows), store.atom_rows(later.rows)
    moves = store.atoms["position"][after] - store.atoms["position"][before]

    # An atom that was wrapped into the cell has not moved.
    lattices = _lattices(later)
    wraps = np.rint(np.einsum("ai,aij->aj", moves, np.linalg.pinv(lattices).repeat(sizes, axis=0)))
    moves -= np.einsum("ai,aij->aj", wraps, lattices.repeat(sizes, axis=0))

    squares = np.einsum("ai,ai->a", moves, moves)
    squares[store.numbers[before] != store.numbers[after]] = np.inf
    of_atoms = np.add.reduceat(squares, np.cumsum(sizes) - sizes) / sizes
    of_cell = np.square(lattices - _lattices(earlier)).sum(axis=(1, 2)) / 3  # all that moves in a one-atom cell
    return np.sqrt(of_atoms + of_cell)


def _lattices(frames: FrameSet) -> np.ndarray:
    """The cells, with rows of zero along open directions."""
    return frames.column("cell") * frames.column("pbc")[:, :, None]
