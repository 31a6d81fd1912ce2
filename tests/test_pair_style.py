"""`pair_style hvdtrain` in PyPI's LAMMPS and in conda-forge's, on one, two and four ranks, against ASE."""

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.deploy.lammps.words import read_settings
from tests import harness, samples
from tests.lammps_tools import assert_equals_ase, dump, frames

MASSES = "mass 1 63.546\nmass 2 196.97\n"
# So thin that atoms meet their own images, and that ghosts are passed on over several ranks.
THIN = (
    """units metal
region box prism 0 7.6 0 3.8 0 3.3 1.3 -0.7 0.9
create_box 2 box
create_atoms 1 single 0.2 0.3 0.1
create_atoms 2 single 2.4 1.9 0.3
create_atoms 1 single 1.9 0.7 2.3
create_atoms 1 single 4.3 2.5 1.8
create_atoms 2 single 5.8 0.6 1.7
"""
    + MASSES
)
CRYSTAL = (
    """units metal
lattice fcc 3.8
region box block 0 3 0 2 0 2
create_box 2 box
create_atoms 1 box
set group all type/fraction 2 0.4 1
displace_atoms all random 0.1 0.1 0.1 1 units box
"""
    + MASSES
)
# It drifts through all regions, and leaves some ranks without atoms on the way.
SLAB = (
    """units metal
processors * 1 1
lattice fcc 3.8
region box prism 0 8 0 2 0 2 1 0 0
create_box 2 box
region slab block 1.1 3.6 INF INF INF INF
create_atoms 1 region slab
set group all type/fraction 2 0.4 1
"""
    + MASSES
    + """variable vx atom "80+2*sin(3*x+y)"
variable vy atom "2*sin(x+5*z)"
velocity all set v_vx v_vy 1 units box
timestep 0.002
fix md all nve
"""
)
MODEL = "pair_style hvdtrain\npair_coeff * * ${model} Cu Au\n"
MD = "velocity all create 300 1 loop geom\nfix md all nve\n" + dump() + "run 2\n"
BONDED = CRYSTAL.replace("lattice", "atom_style bond\nlattice").replace(
    "2 box", "2 box bond/types 1 extra/bond/per/atom 20 extra/special/per/atom 100"
)
BONDS = "bond_style zero\nbond_coeff *\ncreate_bonds single/bond 1 1 2\ncreate_bonds single/bond 1 2 3\n"
SPREAD = "fix spread all pair 1 hvdtrain spread 0\ncompute largest all pair hvdtrain\n"

# The dumps of these equal the calculator's results as they stand.
PLAIN = {
    "thin": THIN + MODEL + MD,
    "no boundaries": "boundary s f p\n" + CRYSTAL.replace("0 3 0 2", "0 3 -0.2 1.8") + MODEL + MD,
    "newton off": "newton off\n" + CRYSTAL + MODEL + MD,
    "tiled": CRYSTAL + MODEL + "comm_style tiled\nbalance 0.5 rcb\n" + MD,
    "bonded": BONDED + MODEL + BONDS + MD,
    "minimize": CRYSTAL + MODEL + dump() + "fix box all box/relax aniso 0\nminimize 0 0 4 50",
    "slab": SLAB + MODEL + "compute rank all property/atom proc\n" + dump(25, "c_rank") + "run 100",
    "npt": CRYSTAL
    + "change_box all triclinic\n"
    + MODEL
    + "velocity all create 300 1 loop geom\nfix npt all npt temp 300 300 0.1 tri 0 0 0.3\n"
    + dump(20, conserved="econserve", kinetic="ke")
    + "run 80",
    "restart": CRYSTAL
    + MODEL
    + "velocity all create 300 1 loop geom\nfix md all nve\nrun 1\nwrite_restart half\nclear\nread_restart half\n"
    + MODEL
    + "fix md all nve\n"
    + dump()
    + "run 1",
}
INPUTS = PLAIN | {
    "real": THIN.replace("metal", "real") + MODEL + MD,
    "wide": CRYSTAL + MODEL.replace("model", "wide").replace("hvdtrain", "hvdtrain head b charge -1 spin 2") + MD,
    "plain torch": THIN + MODEL.replace("hvdtrain", "hvdtrain kernels torch device cpu") + MD,
    "committee": CRYSTAL
    + "displace_atoms all move 0.3 0 0\ncreate_atoms 1 single 0.6 0.3 0.2\n"  # into the core, on one rank alone
    + MODEL.replace("${model}", "${model} ${other}")
    + SPREAD
    + dump(columns="f_spread", largest="c_largest[1]")
    + "run 0",
    "halt": SLAB
    + MODEL.replace("${model}", "${model} ${other}")
    + SPREAD
    + "variable now equal c_largest[1]\nthermo_style custom step v_now\nrun 0\n"
    + 'print "$(v_now)" file first\nvelocity all create 3000 1 loop geom\n'
    + "fix stop all halt 1 v_now > $(1.1*v_now) error continue\n"
    + dump(columns="f_spread")
    + "run 200",
    "overlay": CRYSTAL
    + "pair_style hybrid/overlay hvdtrain lj/cut 6.0\npair_coeff * * hvdtrain ${model} Cu Au\n"
    + "pair_coeff * * lj/cut 0.01 2.3\n"
    + MD,
    "d3": CRYSTAL
    + "pair_style hybrid/overlay hvdtrain dispersion/d3 bj pbe 12.0 12.0\npair_coeff * * hvdtrain ${model} Cu Au\n"
    + "pair_coeff * * dispersion/d3 Cu Au\n"
    + dump()
    + "run 0",
    "exclude": CRYSTAL + MODEL + "neigh_modify exclude type 1 2\n" + MD,
    "null": CRYSTAL
    + "pair_style hybrid hvdtrain zero 3.0\npair_coeff * * hvdtrain ${model} Cu NULL\npair_coeff * 2 zero\n"
    + MD,
}


@pytest.fixture(scope="module")
def models(emt_model, tmp_path_factory):
    """`other` has a longer cutoff. `wide` has heads and states, and features that need several exchanges."""
    folder = tmp_path_factory.mktemp("models")
    plain, charged = copper_gold_frames(12, 1), copper_gold_frames(12, 2)
    for number, atoms in enumerate(charged):
        atoms.info.update(charge=-(number % 2), spin=1 + number % 2, head="ab"[number % 3 > 0])
    networks = {"other": (plain, {"cutoff": 4.0}), "wide": (charged, {"features": 80})}
    paths = {"model": emt_model}
    for name, (its_frames, network) in networks.items():
        data = {"train": samples.write(folder / f"{name}.xyz", its_frames), "validation": 0, "test": []}
        config = samples.config("", folder / name, data=data, model=network, optimizer={"lr": 0.005})
        paths[name] = hvdtrain.train(config).model
    return paths


@pytest.fixture(scope="module")
def runs(lammps, models, tmp_path_factory):
    """The folders of all inputs on a number of ranks."""
    folders = {}

    def on(ranks):
        if ranks not in folders:
            folders[ranks] = tmp_path_factory.mktemp(f"ranks{ranks}")
            variables = [word for name, path in models.items() for word in ("-var", name, path)]
            job = lammps.run_each(folders[ranks], INPUTS, *variables, ranks=ranks)
            (folders[ranks] / "output").write_text(job.stdout)
        return folders[ranks]

    return on


@pytest.fixture(params=[1, 2, 4])
def run(request, runs):
    return runs(request.param)


@pytest.fixture(scope="module")
def calculator(emt_model):
    return hvdtrain.Calculator(emt_model, "cpu")


def bare(atoms, calculator):
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, calculator=calculator)


@pytest.mark.parametrize("name", [*PLAIN, "plain torch"])
def test_every_frame_equals_ases(run, calculator, name):
    dumped = frames(run / name)
    assert len(dumped) > 1
    for atoms in dumped:
        assert_equals_ase(atoms, calculator)


def test_real_units_are_converted(run, calculator):
    assert_equals_ase(frames(run / "real")[-1], calculator, "real")


def test_a_head_and_a_state_are_chosen(run, models):
    atoms = frames(run / "wide")[-1]
    atoms.info = {"charge": -1, "spin": 2}
    calculator = hvdtrain.Calculator(models["wide"], "cpu", head="b")
    assert_equals_ase(atoms, calculator)
    assert abs(bare(atoms, calculator).get_potential_energy() - atoms.arrays["v_pe"][0]) > 1e-3


def test_atoms_cross_regions_and_leave_ranks_empty(runs):
    ranks = np.array([atoms.arrays["c_rank"].ravel() for atoms in frames(runs(4) / "slab")])
    assert (ranks[0] != ranks[-1]).all() and len(set(ranks[0])) < 4
    # Atoms are numbered by their rank, so only the energies can be compared.
    energies = [[atoms.arrays["v_pe"][0] for atoms in frames(runs(count) / "slab")] for count in (1, 4)]
    harness.assert_close(*np.array(energies), 1e-9)


def test_triclinic_npt_conserves_its_energy_while_the_cell_changes(run):
    dumped = frames(run / "npt")
    conserved, kinetic = ([atoms.arrays[name][0] for atoms in dumped] for name in ("v_conserved", "v_kinetic"))
    assert abs(dumped[-1].cell[1, 0]) > 1e-3 and abs(dumped[-1].get_volume() - dumped[0].get_volume()) > 1
    assert np.ptp(conserved) < 0.01 * np.max(kinetic)


def test_a_restart_goes_on_as_the_unbroken_run(run):
    harness.assert_close(frames(run / "restart")[-1].positions, frames(run / "newton off")[-1].positions, 1e-12)


def test_a_committee_gives_its_mean_and_its_spread(run, models):
    (atoms,) = frames(run / "committee")
    committee = hvdtrain.Calculator([models["model"], models["other"]], "cpu")
    assert_equals_ase(atoms, committee, tolerance=1e-9)  # the core's forces are large
    spread = committee.results["forces_std"]
    assert spread.max() > 10 > 1 > spread.min() > 0
    harness.assert_close(atoms.arrays["f_spread"].ravel(), spread, 1e-9)
    harness.assert_close(atoms.arrays["v_largest"][0].item(), spread.max(), 1e-9)
    assert "The repulsive core has acted" in (run / "output").read_text()


def test_fix_halt_stops_at_the_first_large_spread(run):
    *earlier, last = [atoms.arrays["f_spread"].max() for atoms in frames(run / "halt")]
    assert max(earlier) <= 1.1 * np.loadtxt(run / "halt/first") < last


def test_an_overlay_adds_its_energy_and_virial(run, calculator):
    atoms = frames(run / "overlay")[-1]
    distances = neighbor_list("d", atoms, 6.0)
    sixth = (2.3 / distances) ** 6
    energy, virial = 0.02 * (sixth**2 - sixth).sum(), 0.02 * (12 * sixth**2 - 6 * sixth).sum()
    alone = bare(atoms, calculator)
    harness.assert_close(atoms.arrays["v_pe"][0].item(), alone.get_potential_energy() + energy, 1e-10)
    trace = sum(atoms.arrays[name][0].item() for name in ("v_xx", "v_yy", "v_zz")) / 1.6021765e6
    harness.assert_close(trace, virial / atoms.get_volume() - alone.get_stress()[:3].sum(), 1e-10)


def test_d3_is_that_of_its_makers_library(run, calculator):
    harness.require("dftd3")
    from dftd3.interface import DispersionModel, RationalDampingParam

    (atoms,) = frames(run / "d3")
    bohr, hartree = 0.52917721, 27.211386
    model = DispersionModel(atoms.numbers, atoms.positions / bohr, atoms.cell.array / bohr, atoms.pbc)
    model.set_realspace_cutoff(12 / bohr, 12 / bohr, 12 / bohr)
    d3 = model.get_dispersion(RationalDampingParam(method="pbe", atm=False), grad=False)["energy"] * hartree
    added = atoms.arrays["v_pe"][0].item() - bare(atoms, calculator).get_potential_energy()
    assert added == pytest.approx(d3, rel=1e-4)


@pytest.mark.parametrize(("name", "elements"), [("exclude", ["Cu", "Au"]), ("null", ["Cu"])])
def test_atoms_that_do_not_see_each_other_are_separate_structures(run, calculator, name, elements):
    atoms = frames(run / name)[-1]
    energy, forces = 0, np.zeros((len(atoms), 3))
    for element in elements:
        part = bare(atoms[atoms.symbols == element], calculator)
        energy += part.get_potential_energy()
        forces[atoms.symbols == element] = part.get_forces()
    harness.assert_close([atoms.arrays["v_pe"][0].item(), atoms.get_forces()], [energy, forces], 1e-10)


@pytest.mark.parametrize(
    ("style", "coefficients", "message"),
    [
        ("", "", "Give one or more models"),
        ("", "model Cu", "an element for each of the 2 atom types"),
        ("", "model Cu Au Ag", "an element for each of the 2 atom types"),
        ("", "model cu Au", "an element for each of the 2 atom types"),
        ("model.safetensors", "model Cu Au", "The model belongs in pair_coeff"),
        ("dtyp float64", "model Cu Au", "the names are head, device, dtype"),
        ("charge one", "model Cu Au", "charge must be a number"),
        ("trust_code false", "model Cu Au", "yes or no"),
    ],
)
def test_wrong_words_are_named(style, coefficients, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        read_settings(style.split(), coefficients.split(), types=2)
