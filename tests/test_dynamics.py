"""Molecular dynamics with a saved model in ASE."""

import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

import hvdtrain
from hvdtrain.data.example import copper_gold_frames


def test_nve_conserves_energy_to_second_order_in_the_time_step(emt_model):
    def drift_and_exchange(femtoseconds):
        atoms = copper_gold_frames(1, 5)[0]
        atoms.calc = hvdtrain.Calculator(emt_model, "cpu")
        dynamics = VelocityVerlet(atoms, femtoseconds * units.fs)
        energies = np.array(
            [[atoms.get_total_energy(), atoms.get_kinetic_energy()] for _ in dynamics.irun(400 // femtoseconds)]
        )
        return np.ptp(energies, axis=0)

    (coarse, _), (fine, exchanged) = drift_and_exchange(4), drift_and_exchange(2)
    assert fine < 0.003 * exchanged and 3 < coarse / fine < 5
