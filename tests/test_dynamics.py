"""Molecular dynamics with a saved model, in ASE and in a real LAMMPS."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.md.verlet import VelocityVerlet

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.deploy.lammps.loading import find_library
from tests import harness, samples


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained on EMT, so that dynamics are stable."""
    folder = tmp_path_factory.mktemp("dynamics")
    data = {"train": samples.write(folder / "a.xyz", copper_gold_frames(60, 0)), "validation": 0, "test": []}
    return hvdtrain.train(samples.config("", folder / "run", data=data, training={"epochs": 15})).model


def test_nve_conserves_energy_to_second_order_in_the_time_step(model):
    def drift_and_exchange(femtoseconds):
        atoms = copper_gold_frames(1, 5)[0]
        atoms.calc = hvdtrain.Calculator(model, "cpu")
        dynamics = VelocityVerlet(atoms, femtoseconds * units.fs)
        energies = np.array(
            [[atoms.get_total_energy(), atoms.get_kinetic_energy()] for _ in dynamics.irun(400 // femtoseconds)]
        )
        return np.ptp(energies, axis=0)

    (coarse, _), (fine, exchanged) = drift_and_exchange(4), drift_and_exchange(2)
    assert fine < 0.003 * exchanged and 3 < coarse / fine < 5


HEAD = """units {units}
boundary {boundary}
lattice fcc 3.8
region box prism 0 7.6 0 3.8 0 3.8 1.3 -0.7 0.9 units box
create_box 2 box
create_atoms 1 single 0.2 0.3 0.1 units box
create_atoms 2 single 2.4 1.9 0.3 units box
create_atoms 1 single 1.9 0.7 2.0 units box
create_atoms 1 single 4.0 2.3 1.8 units box
create_atoms 2 &
    single 5.8 0.6 1.7 units box
replicate 1 2 1
mass 1 196.97   # gold comes first, unlike in the model
mass 2 63.546
"""
OUTPUT = """compute each all pe/atom
compute sum all reduce sum c_each
thermo_style custom step pe c_sum vol pxx pyy pzz pyz pxz pxy
thermo_modify norm no
dump out all custom 1000 out.dump id type x y z fx fy fz
dump_modify out format float %.15g
run 0
print "$(pe) $(c_sum) $(pxx) $(pyy) $(pzz) $(pyz) $(pxz) $(pxy)" file out.txt
"""


@pytest.fixture
def lammps(model, tmp_path):
    if find_library() is None:
        pytest.skip("needs LAMMPS's shared library")

    def run(body, *options, units="metal", boundary="p p p", status=0):
        (tmp_path / "in.lmp").write_text(HEAD.format(units=units, boundary=boundary) + body)
        return harness.Job(None, "hvdtrain", "lammps", model, "in.lmp", *options, cwd=tmp_path).finish(status)

    return run


@pytest.mark.parametrize(
    ("style", "energy_unit", "pressure_unit"),
    [("metal", 1, units.bar), ("real", units.kcal / units.mol, 101325 * units.Pascal)],
)
def test_lammps_equals_the_calculator_in_a_triclinic_cell(lammps, model, tmp_path, style, energy_unit, pressure_unit):
    assert "types are 1 Au, 2 Cu" in lammps(OUTPUT, units=style).stdout
    table = np.loadtxt(tmp_path / "out.dump", skiprows=9)
    cell = [[7.6, 0, 0], [2.6, 7.6, 0], [-0.7, 0.9, 3.8]]
    atoms = ase.Atoms(np.where(table[:, 1] == 1, 79, 29), table[:, 2:5], cell=cell, pbc=True)
    atoms.calc = hvdtrain.Calculator(model, "cpu")
    energy, summed, *pressure = np.loadtxt(tmp_path / "out.txt")
    harness.assert_close([energy * energy_unit, summed * energy_unit], [atoms.get_potential_energy()] * 2, 1e-6)
    harness.assert_close(table[:, 5:] * energy_unit, atoms.get_forces(), 1e-6)
    np.testing.assert_allclose(-np.array(pressure) * pressure_unit, atoms.get_stress(), rtol=1e-6)


def test_npt_in_a_loop_conserves_its_energy_while_the_cell_changes(lammps, tmp_path):
    body = """velocity all create 300 1
fix npt all npt temp 300 300 0.1 tri 0 0 1.0
thermo_style custom step econserve ke vol
thermo_modify norm no
variable turn loop 4
label again
run ${steps}
print "$(econserve) $(ke) $(vol)" append npt.txt
next turn
jump SELF again
"""
    lammps(body, "--elements", "Au", "Cu", "--var", "steps", "40")
    conserved, kinetic, volume = np.loadtxt(tmp_path / "npt.txt").T
    assert len(volume) == 4 and np.ptp(volume) > 0.5 and np.ptp(conserved) < 0.01 * kinetic.max()


@pytest.mark.parametrize(
    ("body", "style", "message"),
    [
        ("run 0", "lj", "`units lj`, which is not converted"),
        ("mass 2 12\nrun 0", "metal", "mass of type 2, 12, does not single out an element"),
        ("run 0\nunfix hvdtrain\nrun 1", "metal", "would remove the model's forces"),
    ],
)
def test_refusals(lammps, body, style, message):
    error = lammps(body, units=style, status=2).stderr
    assert message in error and "Traceback" not in error
