"""Whether the `forces` in a file of organic molecules are forces or gradients, judged by their C-H bonds."""

import numpy as np

from hvdtrain.data.reading.frames import RawFrame

_LARGEST_MOLECULE = 1000  # atoms
_FEWEST_BONDS = 100
_CLEAR_CORRELATION = 0.6


def sign_by_bonds(frames: list[RawFrame]) -> int | None:
    """Return 1 for forces, which pull a long bond in and push a short one out, -1 for gradients, and None in doubt."""
    lengths: list[float] = []
    pushes: list[float] = []
    for frame in frames:
        for forces in frame.arrays.values():
            frame_lengths, frame_pushes = _bonds(frame, forces)
            lengths += frame_lengths
            pushes += frame_pushes
    if len(lengths) < _FEWEST_BONDS or not (np.std(lengths) > 1e-3 and np.std(pushes) > 0):
        return None
    correlation = np.corrcoef(lengths, pushes)[0, 1]
    if not abs(correlation) > _CLEAR_CORRELATION:
        return None
    return -1 if correlation > 0 else 1


def _bonds(frame: RawFrame, forces: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the length of each C-H bond, and the force that pushes its hydrogen outwards."""
    atoms = len(frame.numbers)
    if atoms > _LARGEST_MOLECULE or not forces.shape == frame.positions.shape == (atoms, 3):
        return [], []
    is_hydrogen = frame.numbers == 1
    vectors = frame.positions[is_hydrogen, None] - frame.positions[frame.numbers == 6]
    distances = np.linalg.norm(vectors, axis=2)
    is_bond = (distances > 0.9) & (distances < 1.3)
    pushes = (vectors * forces[is_hydrogen, None]).sum(axis=2)[is_bond] / distances[is_bond]
    return distances[is_bond].tolist(), pushes.tolist()
