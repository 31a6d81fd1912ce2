"""Real builds of LAMMPS, and a way to compare what they dump with the ASE calculator."""

import os
import sysconfig
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import units

from tests import harness

ROOT = Path(__file__).parents[1]
PYPI, CONDA = ROOT / ".venv-lammps-pypi", ROOT / ".venv-lammps-conda"
PYPI_PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": PYPI}))
# In eV and eV/Å³, by LAMMPS's own constants.
UNITS = {"metal": (1.0, 1 / 1.6021765e6), "real": (units.kcal / units.mol, units.kcal / units.mol / 68568.415)}

AXES = ("xx", "yy", "zz", "xy", "xz", "yz")
TOTALS = {"pe": "c_thermo_pe"} | {axes: f"c_virial[{place}]" for place, axes in enumerate(AXES, start=1)}


def dump(every=1, columns="", **totals):
    """Commands that dump the atoms with their results and, in each row, those of the whole box."""
    lines = ["compute each all pe/atom", "compute stress all stress/atom NULL virial"]
    lines.append("compute virial all pressure NULL virial")
    for name, formula in (TOTALS | totals).items():
        lines += [f"variable total_{name} equal {formula}", f"variable {name} atom v_total_{name}"]
        columns += f" v_{name}"
    lines.append(f"dump out all custom {every} out.dump id type x y z fx fy fz c_each c_stress[*] {columns}")
    return "\n".join([*lines, "dump_modify out format float %.17g sort id\n"])


def use_pypis_lammps(monkeypatch):
    """Make it look as if the extra were installed, without its `mpirun` on the path."""
    if not (PYPI / "ready").exists():
        pytest.skip("needs PyPI's LAMMPS: run `make lammps`")
    monkeypatch.setenv("PYTHONPATH", str(PYPI_PACKAGES), prepend=os.pathsep)
    monkeypatch.syspath_prepend(PYPI_PACKAGES)


class Lammps:
    """One build, with its own MPI. PyPI's finds the plugin by itself, and conda-forge's by LAMMPS_PLUGIN_PATH."""

    def __init__(self, name):
        self.name = name
        prefix = {"pypi": PYPI, "conda": CONDA}[name]
        if not (prefix / "ready").exists():
            pytest.skip(f"needs the LAMMPS of {name}: run `make lammps`")
        self.lmp = prefix / "bin/lmp"
        self._mpirun = [prefix / "bin/mpirun"]
        self.plugin = Path(harness.Job(None, "hvdtrain", "lammps", "--plugin").finish().stdout.strip())
        self._variables = {}
        if name == "conda":
            self._mpirun += ["--allow-run-as-root", "--oversubscribe"]
            self._variables = {"LAMMPS_PLUGIN_PATH": str(self.plugin.parent)}

    def launcher(self, ranks):
        return [*self._mpirun, "-np", ranks] if ranks > 1 else []

    def start(self, folder, text, *options, ranks=1):
        (folder / "in.lmp").write_text(text + "\n")
        command = [*self.launcher(ranks), self.lmp, "-nonbuf", "-in", "in.lmp", *options]
        return harness.Job(None, *command, cwd=folder, env=self._variables)

    def run_each(self, folder, inputs, *options, ranks=1):
        """Run each input in a subfolder of its name. They share one process, since loading torch takes seconds."""
        return self.start(folder, one_after_another(folder, inputs), *options, ranks=ranks).finish()


def one_after_another(folder, inputs):
    lines = []
    for name, text in inputs.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "in.lmp").write_text(text + "\n")
        lines += [f'shell cd "{folder / name}"', "include in.lmp", "clear"]
    return "\n".join(lines)


def frames(folder, elements=("Cu", "Au")):
    """The dump's frames, whose arrays keep LAMMPS's units."""
    return ase.io.read(folder / "out.dump", ":", format="lammps-dump-text", specorder=list(elements))


def assert_equals_ase(atoms, calculator, style="metal", tolerance=1e-10):
    """A dumped frame has the calculator's energy, forces and stress, and each atom's share of them."""
    energy_unit, pressure_unit = UNITS[style]
    calculator.calculate(ase.Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info=atoms.info))
    expected = dict(calculator.results)
    calculator.calculate(calculator.atoms, ["virials"])
    columns = {name: values.ravel() for name, values in atoms.arrays.items()}
    stress = [-columns[f"v_{axes}"][0] for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
    virials = np.transpose([columns[f"c_stress[{place}]"] for place in (1, 2, 3, 6, 5, 4)])
    assert np.abs(expected["forces"]).max() > 1e-3
    harness.assert_close(columns["v_pe"][0] * energy_unit, expected["energy"], tolerance)
    harness.assert_close(columns["c_each"] * energy_unit, expected["energies"], tolerance)
    harness.assert_close(atoms.get_forces() * energy_unit, expected["forces"], tolerance)
    harness.assert_close(virials * pressure_unit, calculator.results["virials"], tolerance)
    if "stress" in expected:
        harness.assert_close(np.multiply(stress, pressure_unit), expected["stress"], tolerance)


class Soft(torch.nn.Module):
    """LAMMPS's `pair_style soft` as a factory's network. A pair's height is the product of its elements' strengths."""

    def __init__(self, elements, cutoff, strengths):
        super().__init__()
        self.cutoff = cutoff
        self.strengths = torch.nn.Parameter(torch.tensor([strengths[name] for name in elements], dtype=torch.float64))

    def forward(self, graph):
        senders, receivers = graph.edge_index
        heights = self.strengths[graph.species[senders]] * self.strengths[graph.species[receivers]]
        halves = heights * (1 + torch.cos(torch.pi * graph.edge_vectors.norm(dim=1) / self.cutoff)) / 2
        return halves.new_zeros(len(graph.species)).index_add(0, receivers, halves)
