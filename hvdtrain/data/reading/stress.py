"""A frame's stress in eV/Å³, from the stress or the virial in its file."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.keys import MatchedKeys
from hvdtrain.data.reading.values import brief, read_array, read_weight, symmetric_voigt
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import STRESS

ZERO_STRESS = Finding(
    Kind.UNUSABLE_LABEL, "have a stress of exactly zero, which stands for none, so it is left out", (STRESS.name,)
)
_NO_VIRIAL = Finding(
    Kind.UNUSABLE_LABEL, "have a virial of -1e6, GPUMD's mark for none, so it is left out", (STRESS.name,)
)
_NO_CELL = Finding(
    Kind.UNUSABLE_LABEL, "have a stress or virial but no periodic cell, so it is left out", (STRESS.name,)
)
_GPUMD_MISSING_VIRIAL = -1e6


def read_stress(
    raw: RawFrame,
    keys: MatchedKeys,
    factors: Mapping[str, float],
    volume: float,
    findings: Counter[Finding],
    keep_zeros: bool,
) -> tuple[np.ndarray | None, str]:
    """Return the six components of the stress, or None, and whether they come from the "stress" or the "virial".

    Where a stress is left out, the reason is counted in `findings`.
    """
    stress = _tensor("stress", raw, keys)
    virial = _tensor("virial", raw, keys)
    if virial is not None and (virial == _GPUMD_MISSING_VIRIAL).all():
        findings[_NO_VIRIAL] += 1
        virial = None
    if stress is None and virial is None:
        return None, "stress"
    if volume < 1e-9:
        findings[_NO_CELL] += 1
        return None, "stress"
    only_zeros = not any(tensor.any() for tensor in (stress, virial) if tensor is not None)
    if only_zeros and not keep_zeros:
        findings[ZERO_STRESS] += 1
        return None, "stress"

    from_virial = None
    if virial is not None:
        from_virial = symmetric_voigt(virial) * (-factors["virial"] / volume)
    if stress is None:
        return from_virial, "virial"
    stress = symmetric_voigt(stress) * factors["stress"]
    if from_virial is not None:
        _require_agreement(stress, from_virial, keys["stress"][0], keys["virial"][0])
    return stress, "stress"


def _tensor(quantity: str, raw: RawFrame, keys: MatchedKeys) -> np.ndarray | None:
    """Return the stress or the virial as the file has it, unless it is missing or has a weight of zero."""
    if quantity not in keys or not read_weight(f"{quantity}_weight", raw, keys):
        return None
    return read_array(quantity, raw.values, keys, (6, 9))


def _require_agreement(stress: np.ndarray, from_virial: np.ndarray, stress_key: str, virial_key: str) -> None:
    if np.abs(stress - from_virial).max() > 1e-5 + 1e-3 * np.abs(stress).max():
        raise FrameError(
            f"{stress_key} and {virial_key} disagree: they give a stress of {brief(stress)} and "
            f"{brief(from_virial)} eV/Å³. Check data.units.stress, or choose one with "
            f"`data.keys: {{stress: {stress_key}}}` or `data.keys: {{virial: {virial_key}}}`."
        )
