"""Fails unless our forces and stress equal those of MACE's own calculator: mace_check.py MODEL FRAME."""

import sys

import ase.io
import numpy as np

import hvdtrain
from hvdtrain.models.saving import SavedModel

potential, atoms = SavedModel.read(sys.argv[1]).build(), ase.io.read(sys.argv[2])

from mace.calculators import MACECalculator  # noqa: E402

ours, theirs = hvdtrain.Calculator(sys.argv[1], "cpu"), MACECalculator(models=potential.network.mace, device="cpu")
for name in ("forces", "stress"):
    expected = potential.scale.item() * theirs.get_property(name, atoms)
    assert np.abs(expected).max() > 1e-6
    np.testing.assert_allclose(ours.get_property(name, atoms), expected, atol=1e-10)
