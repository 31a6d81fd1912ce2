"""Holding out a fraction of the training frames."""

import numpy as np

from hvdtrain.data.store import FrameSet


def split_off(frames: FrameSet, fraction: float, split_seed: int | None, seed: int) -> tuple[FrameSet, FrameSet]:
    """Training and validation frames. Of each head, training keeps a frame of every element and label."""
    if not fraction:
        return frames, frames[:0]
    rows = _by_shuffling(frames, fraction, seed) if split_seed is None else _by_geometry(frames, fraction, split_seed)
    held_out = np.isin(frames.rows, rows)
    return frames[~held_out], frames[held_out]


def _by_geometry(frames: FrameSet, fraction: float, seed: int) -> np.ndarray:
    """If the fraction takes no frame, the one that came closest serves. More frames can only send it to training."""
    ordered = frames[np.argsort(-_draws(frames, seed), kind="stable")]
    identities = ordered.column("identity")
    spare = ordered[~np.isin(identities, frames.store.index["identity"][_needed(ordered)])]
    draws = _draws(spare, seed)
    return spare.rows[(draws < fraction) | (draws == draws.min(initial=1))]


def _draws(frames: FrameSet, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each frame, by SplitMix64's mixing. Runs depend on it, so it must never change."""
    values = frames.column("identity") + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return (values >> np.uint64(11)) / 2.0**53


def _by_shuffling(frames: FrameSet, fraction: float, seed: int) -> np.ndarray:
    shuffled = frames[np.random.RandomState(seed).permutation(len(frames))]
    return shuffled.rows[~np.isin(shuffled.rows, _needed(shuffled))][-max(1, round(fraction * len(frames))) :]


def _needed(ordered: FrameSet) -> list[int]:
    """The first frame of each element and label. Validation takes from the end, so it seldom has to step around one."""
    needed: list[int] = []
    for own in ordered.by_head().values():
        needed += own.first_frames_by_element().values()
        needed += [own.rows[has.argmax()] for has in own.column("labelled").T if has.any()]
    return needed
