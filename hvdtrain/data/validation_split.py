"""Holding out a fraction of the training frames, so that their errors are an honest measure.

Frames are held out in blocks. A block is one frame, a short trajectory, or a stretch of a long one. Each block has a
draw from 0 to 1, which comes from its geometry, and it is held out if that is below the fraction.
"""

import math
from collections.abc import Iterator

import numpy as np

from hvdtrain.data.states import states_of
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.data.trajectories import trajectory_starts

_LONGEST_UNCUT = 50  # steps; most relaxations are shorter, and their last steps are all alike
_SHORTEST_BLOCK = 10  # steps
_MOST_BLOCKS = 30  # of one trajectory
_FEWEST_FOR_BOTH_SIDES = 5  # frames of one config_type and head
_MOST_GROUPS = 100  # with more, config_type names single structures and not kinds of them
_LARGEST_EXCESS = 1 / 3  # of the frames that training should keep, the share that whole blocks may take from it


def held_out(frames: FrameSet, fraction: float, seed: int, trained_on: np.ndarray | None = None) -> np.ndarray:
    """Return for each frame whether it goes to validation. `trained_on` marks those that a model has already seen."""
    blocks, draws = _blocks(frames, fraction, seed)
    groups = [*_groups_by_type(frames), *_groups_by_size(frames, fraction)]

    # Training keeps a frame of every element, label, state and group. The highest draws would mostly stay anyway.
    order = np.argsort(-draws, kind="stable")
    must_train = np.isin(frames.rows, _needed(frames[order]))
    for group in groups:
        must_train[group[draws[group].argmax()]] = True
    is_spare = ~np.isin(blocks, blocks[must_train])
    for group in [*groups, np.arange(len(frames))]:
        is_spare[_beyond_the_limit(group[is_spare[group]], len(group), blocks, draws, fraction)] = False
    if trained_on is not None:
        must_train |= trained_on
    geometries = frames.column("geometry")
    must_train = np.isin(geometries, geometries[must_train])

    is_held = (draws < fraction) & is_spare & ~must_train
    is_held &= ~np.isin(geometries, geometries[~is_held])  # a geometry stays on one side, in all its states
    # Validation gets something of every group, and so of the frames as a whole.
    for group in [*groups, np.arange(len(frames))]:
        if not is_held[group].any():
            block = _closest_block(group[~must_train[group]], blocks, draws, is_spare, fraction)
            is_held |= np.isin(geometries, geometries[block])
    return is_held


def held_out_by_old_rules(frames: FrameSet, fraction: float, split_seed: int | None, seed: int) -> np.ndarray:
    """Return for each frame whether it goes to validation in a run that began with hvdtrain 0.2 or 0.1.

    0.2 drew each frame on its own. 0.1, which had no `split_seed`, shuffled them.
    """
    if split_seed is None:
        shuffled = frames[np.random.RandomState(seed).permutation(len(frames))]
        spare_rows = shuffled.rows[~np.isin(shuffled.rows, _needed(shuffled))]
        count = max(1, round(fraction * len(frames)))
        return np.isin(frames.rows, spare_rows[-count:])
    draws = frame_draws(frames, split_seed)
    needed = _needed(frames[np.argsort(-draws, kind="stable")])
    is_spare = ~np.isin(frames.column("geometry"), frames.store.index["geometry"][needed])
    return is_spare & ((draws < fraction) | (draws == draws[is_spare].min(initial=1)))


def frame_draws(frames: FrameSet, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each frame, by SplitMix64's mixing. Runs depend on it, so it must never change."""
    values = frames.column("geometry") + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return (values >> np.uint64(11)) / 2.0**53


def _blocks(frames: FrameSet, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of each frame's block, and that block's draw."""
    starts = np.flatnonzero(trajectory_starts(frames))
    lengths = np.diff(starts, append=len(frames))
    block_counts = np.where(lengths > _LONGEST_UNCUT, np.minimum(lengths // _SHORTEST_BLOCK, _MOST_BLOCKS), 1)

    first_frames = starts.repeat(lengths)
    steps = np.arange(len(frames)) - first_frames
    place_of_block = steps * block_counts.repeat(lengths) // lengths.repeat(lengths)
    # With draws that are one fraction apart, the held-out blocks are evenly spaced along their trajectory.
    draws = (frame_draws(frames, seed)[first_frames] + fraction * place_of_block) % 1
    return first_frames + place_of_block, draws


def _groups_by_type(frames: FrameSet) -> Iterator[np.ndarray]:
    """The places of the frames of each head and config_type that must be on both sides."""
    heads = frames.store.head_of(frames.rows)
    for head in np.unique(heads):
        places = np.flatnonzero(heads == head)
        config_types = frames.column("config_type")[places]
        large_types = np.flatnonzero(np.bincount(config_types) >= _FEWEST_FOR_BOTH_SIDES)
        if 0 < len(large_types) <= _MOST_GROUPS:
            yield from (places[config_types == config_type] for config_type in large_types)
        elif len(places) >= _FEWEST_FOR_BOTH_SIDES:
            yield places


def _groups_by_size(frames: FrameSet, fraction: float) -> Iterator[np.ndarray]:
    """Yield the places of the frames in each range of sizes that must be on both sides.

    Size often tells surfaces or hot cells apart where no config_type does.
    """
    octaves = np.frexp(frames.column("atoms"))[1]
    for octave, count in enumerate(np.bincount(octaves)):
        if count >= max(_FEWEST_FOR_BOTH_SIDES, 0.5 / fraction):
            yield np.flatnonzero(octaves == octave)


def _beyond_the_limit(
    spare: np.ndarray, group_size: int, blocks: np.ndarray, draws: np.ndarray, fraction: float
) -> np.ndarray:
    """Return those of a group's spare frames whose blocks would give validation far more than its fraction."""
    limit = group_size * (fraction + _LARGEST_EXCESS * (1 - fraction))
    _, firsts, block_of_frame, lengths = np.unique(
        blocks[spare], return_index=True, return_inverse=True, return_counts=True
    )
    is_beyond = lengths > limit
    order = np.argsort(draws[spare[firsts]], kind="stable")
    order = order[~is_beyond[order]]
    is_beyond[order] = np.cumsum(lengths[order]) > limit
    is_beyond &= lengths > 1  # single frames even out by themselves
    return spare[is_beyond[block_of_frame]]


def _closest_block(
    candidates: np.ndarray, blocks: np.ndarray, draws: np.ndarray, is_spare: np.ndarray, fraction: float
) -> np.ndarray:
    """Return the candidates in the block with the lowest draw. If training needs every block, only that one's end."""
    if not len(candidates):
        return candidates
    spare = candidates[is_spare[candidates]]
    pool = spare if len(spare) else candidates
    lowest = pool[draws[pool].argmin()]
    block = pool[blocks[pool] == blocks[lowest]]
    if len(spare):
        return block
    return block[-math.ceil(fraction * len(block)) :]


def _needed(ordered: FrameSet) -> list[int]:
    """Return the rows that training must keep: each head's first frame with each element, label and state."""
    rows: list[int] = []
    for frames in ordered.by_head().values():
        rows += frames.first_frames_by_element().values()
        rows += frames.rows[np.unique(states_of(frames)[1], return_index=True)[1]].tolist()
        rows += [frames.rows[has_label.argmax()] for has_label in frames.column("labelled").T if has_label.any()]
    return rows
