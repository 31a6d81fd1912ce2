"""What a model remembers of the frames that it was trained on, so that further training never validates on them."""

from dataclasses import dataclass, field

import numpy as np

from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.data.validation_split import frame_draws


@dataclass(frozen=True)
class SeenFrames:
    """The frames that a model has been trained on, as far as its file tells."""

    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """Four bytes of each frame's hash. A chance match only keeps one more frame in training."""
    old_files: list[str] = field(default_factory=list)
    """The SHA-256 of the training files of a model of hvdtrain 0.2, which has no fingerprints."""

    def among(self, frames: FrameSet, fraction: float, seed: int) -> np.ndarray:
        """For each frame, whether the model has seen it. An old model is taken to have had this fraction and seed."""
        is_old_file = np.array([blocks[0] in self.old_files for blocks in frames.store.hashes])
        in_old_file = is_old_file[frames.store.file_of(frames.rows)]
        was_held_out = frame_draws(frames, seed) < fraction
        return np.isin(_fingerprints(frames), self.fingerprints) | (in_old_file & ~was_held_out)

    def fingerprints_with(self, frames: FrameSet) -> np.ndarray:
        """What the model remembers once it has been trained on these frames too."""
        return np.union1d(self.fingerprints, _fingerprints(frames))


def _fingerprints(frames: FrameSet) -> np.ndarray:
    return frames.column("geometry").astype(np.int32)
