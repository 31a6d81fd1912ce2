"""Monte Carlo and replicas: the same input with LAMMPS's `pair_style soft`, and with that behind our plugin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.models.saving import SavedModel
from tests import harness, samples
from tests.lammps_tools import assert_equals_ase, dump, frames
from tests.test_pair_style import CRYSTAL, MASSES, MODEL

REFERENCE = -2.0  # eV for each atom, which the chemical potential must make up for
STYLES = {
    "native": "pair_style soft 3.5\npair_coeff 1 1 0.25\npair_coeff 2 2 0.49\nvariable each_atom equal 0\n",
    "plugin": "pair_style hvdtrain trust_code yes\npair_coeff * * ${soft} Cu Au\n"
    + f"variable each_atom equal {REFERENCE}\n",
}
GAS = (
    "units metal\nregion box block 0 8 0 8 0 8\ncreate_box 2 box\ncreate_atoms 1 random 12 1 NULL\n"
    + "create_atoms 2 random 6 2 NULL\n"
    + MASSES
)
VACANCY = (
    "units metal\natom_modify map array sort 0 0\nlattice fcc 3.8\nregion box block 0 2 0 2 0 2\ncreate_box 2 box\n"
    + "create_atoms 1 box\ngroup gone id 2\ndelete_atoms group gone compress no\n"
    + MASSES
)
ENERGY = "$(pe-v_each_atom*atoms)"
MONTE_CARLO = {
    "gcmc": "group cu type 1\nfix mc cu gcmc 1 10 3 1 7 1000 $(v_each_atom-1) 0.5 full_energy\n",
    "widom": "fix mc all widom 1 10 1 7 1000 full_energy\n",
    "swap": "fix mc all atom/swap 1 10 7 1000 ke no types 1 2\n",
}
COUNTS = {"gcmc": "$(f_mc[2]) $(f_mc[4]) $(f_mc[6])", "widom": "$(f_mc[1]-v_each_atom)", "swap": "$(f_mc[2])"}
REPLICAS = {
    "neb": "fix path all neb 1.0\nmin_style quickmin\ntimestep 0.01\nneb 0 0 30 10 10 final ../final\n",
    "temper": "variable t world 500 600 720\nvelocity all create $t 1 loop geom\nfix md all nvt temp $t $t 0.1\n"
    + "temper 60 5 $t md 0 7\n",
}


@pytest.fixture(scope="module")
def soft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soft")
    data = {"train": samples.write(folder / "a.xyz", copper_gold_frames(4, 0)), "validation": 0, "test": []}
    config = samples.config("", folder / "run", data=data, training={"epochs": 1})
    config["model"] = {"name": "tests.lammps_tools:Soft", "cutoff": 3.5, "options": {"strengths": {"Cu": 1, "Au": 1}}}
    model = SavedModel.read(hvdtrain.train(config).model, trust_code=True)
    assert model.recipe.elements == ["Cu", "Au"]
    weights = {"network.strengths": [0.5, 0.7], "scale": [1.0], "reference_energies": [[REFERENCE] * 2]}
    weights = {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}
    replace(model, weights=weights).write(folder / "soft.safetensors")
    weights["reference_energies"] *= 400  # as from a code that counts more electrons
    replace(model, weights=weights).write(folder / "soft.safetensors.deep")
    return folder / "soft.safetensors"


@pytest.fixture(scope="module")
def monte_carlo(lammps, soft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monte-carlo")
    inputs = {}
    for name, fix in MONTE_CARLO.items():
        for kind, style in STYLES.items():
            # Our style gets the full energy without asking for it.
            its_fix = fix.replace(" full_energy", "") if kind == "plugin" else fix
            report = f'run 20\nprint "{ENERGY} {COUNTS[name]}" file result'
            inputs[f"{name} {kind}"] = GAS + style + its_fix + report
    deep = inputs["gcmc plugin"].replace("${soft}", "${soft}.deep").replace(f"equal {REFERENCE}", "equal 0")
    inputs["gcmc deep"] = deep.replace("trust_code", "reference_energies no trust_code")
    lammps.run_each(folder, inputs, "-var", "soft", soft)
    return folder


@pytest.mark.parametrize("name", MONTE_CARLO)
def test_the_same_moves_are_accepted(monte_carlo, name):
    native, plugin = (np.loadtxt(monte_carlo / f"{name} {kind}/result") for kind in STYLES)
    assert (np.abs(native) > 0).all() and (native < 200).all()  # of 200 trials
    harness.assert_close(plugin, native, 1e-9)


def test_reference_energies_that_would_overflow_are_refused_or_left_out(monte_carlo, lammps, soft, tmp_path):
    harness.assert_close(*(np.loadtxt(monte_carlo / f"gcmc {kind}/result") for kind in ("deep", "native")), 1e-9)
    text = (monte_carlo / "gcmc deep/in.lmp").read_text().replace("reference_energies no", "")
    output = lammps.start(tmp_path, text, "-var", "soft", soft).finish(1).stdout
    assert "overflow on this model's reference energies (Cu -800.0000, Au -800.0000 eV)" in output


def test_on_two_ranks_gcmc_deletes_an_atom_only_if_that_pays(lammps, emt_model, tmp_path):
    calculator = hvdtrain.Calculator(emt_model, "cpu")
    perfect = CRYSTAL.replace("set group", "# ").replace("displace_atoms", "# ") + MODEL
    lammps.run_each(tmp_path, {"perfect": perfect + dump() + "run 0"}, "-var", "model", emt_model)
    (atoms,) = frames(tmp_path / "perfect")
    threshold = calculator.get_potential_energy(atoms.copy()) - calculator.get_potential_energy(atoms[1:])
    inputs = {
        name: perfect + f"fix mc all gcmc 1 6 0 1 7 20 {threshold + offset} 0.1\nrun 2\nunfix mc\n" + dump() + "run 0"
        for name, offset in {"keep": 0.05, "delete": -0.05}.items()
    }
    lammps.run_each(tmp_path, inputs, "-var", "model", emt_model, ranks=2)
    (kept,), (deleted,) = frames(tmp_path / "keep"), frames(tmp_path / "delete")
    assert len(deleted) < len(kept) == len(atoms)
    assert_equals_ase(deleted, calculator)


@pytest.fixture(scope="module")
def replicas(lammps, soft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    (folder / "final").write_text("1\n1 1.9 1.9 0\n")  # the first atom hops into the vacancy
    report = f'run 0\nprint "{ENERGY} $(x[1]) $(y[1]) $(vx[1])" file result$(part)'
    inputs = {
        f"{name} {kind}": VACANCY + style + text + report
        for name, text in REPLICAS.items()
        for kind, style in STYLES.items()
    }
    job = lammps.run_each(folder, inputs, "-var", "soft", soft, "-partition", "3x1", ranks=3)
    (folder / "output").write_text(job.stdout)
    return folder


@pytest.mark.parametrize("name", REPLICAS)
def test_each_replica_takes_the_same_path(replicas, name):
    files = (sorted((replicas / f"{name} {kind}").glob("result*")) for kind in STYLES)
    native, plugin = (np.array(list(map(np.loadtxt, of_kind))) for of_kind in files)
    assert native.shape == (3, 4) and np.ptp(native[:, 0]) > 1e-3
    harness.assert_close(plugin, native, 1e-7)
