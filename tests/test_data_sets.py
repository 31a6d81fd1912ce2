"""The layouts of published data sets and of other trainers, and what is left to ASE."""

import gzip
import io
import json
import random

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
from ase import units
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain import InputError
from hvdtrain.data.reading.folders import search_folder
from hvdtrain.data.reading.text import json_stream
from hvdtrain.runtime.errors import FrameError
from tests.data_set_tools import KBAR, KCAL, TYPE_MAP, crystals, numbers, on_calculator, read, stack
from tests.data_tools import expected, load, stored
from tests.harness import assert_close


@pytest.fixture
def outputs(real_data):
    if not (folder := real_data.parent / "outputs").is_dir():
        pytest.skip("there is no folder `outputs` beside the real data")
    return folder


def record(layout, atoms):
    sites = [
        {"species": [{"element": symbol, "occu": 1}], "abc": abc, "properties": {"magmom": float("nan")}}
        for symbol, abc in zip(atoms.symbols, atoms.get_scaled_positions(wrap=False).tolist(), strict=True)
    ]
    energy, forces, pressure = atoms.info["energy"], atoms.arrays["forces"].tolist(), -atoms.info["stress"] / KBAR
    xx, yy, zz, yz, xz, xy = pressure.tolist()
    return {"structure": {"lattice": {"matrix": atoms.cell.tolist()}, "sites": sites}} | {
        "mptrj": {"uncorrected_total_energy": energy, "corrected_total_energy": energy - 1, "force": forces}
        | {"stress": [[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]},
        "matpes": {"energy": energy, "forces": forces, "stress": pressure.tolist(), "matpes_id": "m"},
        "mlearn": {"outputs": {"energy": energy, "forces": forces, "virial_stress": [xx, yy, zz, xy, yz, xz]}},
    }[layout]


def fitsnap_text(frames):
    data = [
        {"Positions": atoms.positions.tolist(), "Lattice": atoms.cell.tolist(), "AtomTypes": list(atoms.symbols)}
        | {"Energy": atoms.info["energy"] / units.Hartree, "Forces": atoms.arrays["forces"].tolist()}
        | {"Stress": (-voigt_6_to_full_3x3_stress(atoms.info["stress"]) / KBAR).tolist()}
        for atoms in frames
    ]
    styles = {"EnergyStyle": "hartree", "StressStyle": "kB", "ForcesStyle": "electronvoltperangstrom"}
    return "A {comment}\n" + json.dumps({"Dataset": {"Data": data} | styles})


def mtp_text(frames):
    lines = []
    for atoms in frames:
        lines += ["BEGIN_CFG", " Size", "  4", " SuperCell", *map(numbers, atoms.cell)]
        lines += [" AtomData: id fx fy fz type direct_x direct_y direct_z"]
        rows = zip(atoms.arrays["forces"], atoms.numbers, atoms.get_scaled_positions(wrap=False), strict=True)
        lines += [f"{n + 1} {numbers(f)} {int(z == 8)} {numbers(s)}" for n, (f, z, s) in enumerate(rows)]
        lines += [" Energy", str(atoms.info["energy"]), " PlusStress: xy xz yz zz yy xx"]
        lines += [numbers(-atoms.get_volume() * atoms.info["stress"][::-1]), " Feature EFS_by\tVASP", "END_CFG", ""]
    return "\n".join(lines)


def n2p2_text(frames):
    lines = []
    for atoms in frames:
        lines += ["begin set=train", "comment the end", *(f"lattice {numbers(v / units.Bohr)}" for v in atoms.cell)]
        forces = atoms.arrays["forces"] * units.Bohr / units.Hartree
        rows = zip(atoms.positions / units.Bohr, atoms.symbols, forces, strict=True)
        lines += [f"atom {numbers(r)} {symbol} 0.1 0.2 {numbers(f)}" for r, symbol, f in rows]
        lines += [f"energy {atoms.info['energy'] / units.Hartree}", "charge 0.0", "end"]
    return "\n".join(lines)


def dump_text(frames, kind="type", names=(1, 2, 2, 1), scaled=False, general=False, style=None):
    lines = [] if style is None else ["ITEM: UNITS", style]
    for atoms in frames:
        (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell
        lines += ["ITEM: TIME", "0.5", "ITEM: TIMESTEP", "0", "ITEM: NUMBER OF ATOMS", "4"]
        if general:
            lines += ["ITEM: BOX BOUNDS abc origin pp pp pp", *(f"{numbers(vector)} 0" for vector in atoms.cell)]
        else:
            shifts = 0, xy, xz, xy + xz
            lines += ["ITEM: BOX BOUNDS xy xz yz pp pp pp", numbers([min(shifts), x + max(shifts), xy])]
            lines += [numbers([min(0, yz), y + max(0, yz), xz]), numbers([0, z, yz])]
        positions = atoms.get_scaled_positions(wrap=False) if scaled else atoms.positions
        lines += [f"ITEM: ATOMS id {kind} {'xs ys zs' if scaled else 'xu yu zu'} fx fy fz"]
        lines += [f"{n + 8} {names[n]} {numbers([positions[n], atoms.arrays['forces'][n]])}" for n in (2, 0, 3, 1)]
    return "\n".join(lines) + "\n"


def mptrj_text(frames):
    first, *others = (record("mptrj", atoms) for atoms in frames)
    return json.dumps({"mp-1": {"0": first}, "mp-2": dict(enumerate(others))})


ATOMIC_UNITS = {"energy": "Hartree", "length": "Bohr"}
# By format, how it is written and which labels it lacks.
TEXTS = {
    "mptrj": (mptrj_text, ()),
    "matpes": (lambda frames: json.dumps([record("matpes", atoms) for atoms in frames], indent=1), ()),
    "matpes lines": (lambda frames: "".join(json.dumps(record("matpes", atoms)) + "\n" for atoms in frames), ()),
    "mlearn": (lambda frames: json.dumps([record("mlearn", atoms) for atoms in frames]), ()),
    "fitsnap": (fitsnap_text, ()),
    "mtp": (mtp_text, ()),
    "n2p2": (n2p2_text, ("stress",)),
    "dump": (dump_text, ("energy", "stress")),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_reads_alike_whatever_its_encoding_compression_and_blocks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(json_stream, "_BLOCK", 7)
    frames, (write, lacking), path = crystals(), TEXTS[kind], tmp_path / "nameless"
    text, windows = write(frames), write(frames).replace("\n", "\r\n")
    settings = TYPE_MAP | ({"units": ATOMIC_UNITS} if kind == "n2p2" else {})
    for content in (text.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16"), gzip.compress(text.encode())):
        path.write_bytes(content)
        assert_close(read(path, **settings)[0], [expected(atoms, **dict.fromkeys(lacking)) for atoms in frames])


@pytest.mark.parametrize("kind", TEXTS)
def test_a_file_cut_short_is_refused_and_damage_never_crashes(tmp_path, kind):
    text, path, generator = TEXTS[kind][0](crystals()), tmp_path / "a", random.Random(0)
    for share in (0.5, 0.8, 0.9):
        path.write_text(text[: int(share * len(text))])
        with pytest.raises(FrameError, match="cut short"):
            read(path, **TYPE_MAP)
    refused = 0
    for _ in range(50):
        place = generator.randrange(len(text))
        path.write_text(text[:place] + generator.choice('x9 \n"[]{},-²') + text[place + generator.choice([1, 9]) :])
        try:
            read(path, **TYPE_MAP)
        except FrameError:
            refused += 1
    assert refused > 15


def test_json_is_read_a_record_at_a_time_and_a_huge_record_is_refused(monkeypatch):
    monkeypatch.setattr(json_stream, "_BLOCK", 100)
    monkeypatch.setattr(json_stream, "_LARGEST_VALUE", 1000)
    values = [*(np.arange(5000) / 7).tolist(), "x" * 100_000]
    elements = json_stream.JsonStream(file := io.StringIO(json.dumps(values))).elements()
    assert [next(elements) for _ in range(5000)] == values[:-1]
    with pytest.raises(FrameError, match="record is larger"):
        next(elements)
    assert file.read()
    with pytest.raises(FrameError, match="too deep"):
        monkeypatch.undo()
        json_stream.JsonStream(io.StringIO("[" * 200_000)).value()


def test_json_with_labels_beyond_the_head_a_chosen_energy_and_a_shared_site(tmp_path):
    atoms, path = crystals(1)[0], tmp_path / "a.json"
    entry = record("mptrj", atoms)
    entry["structure"]["properties"] = {"note": "x" * 100_000}
    path.write_text(json.dumps({"mp-1": {"0": entry}}))
    found, _ = read(path, keys={"energy": "corrected_total_energy"})
    assert_close(found, [expected(atoms, energy=atoms.info["energy"] - 1)])
    path.write_text(path.read_text().replace('"occu": 1', '"occu": 0.5', 1))
    with pytest.raises(FrameError, match="partly occupied"):
        read(path)


@pytest.mark.parametrize("kind", ["mlearn", "fitsnap", "mtp"])
def test_a_stress_of_zeros_is_no_label(tmp_path, kind):
    atoms = crystals(1)[0]
    atoms.info["stress"] *= 0
    (path := tmp_path / "a").write_text(TEXTS[kind][0]([atoms]))
    found, remarks = read(path, **TYPE_MAP)
    assert "stress" not in found[0] and "exactly zero" in remarks


def test_mtps_old_stress_unconverged_frames_and_types(tmp_path):
    frames = crystals()
    (path := tmp_path / "a.cfg").write_text(mtp_text(frames).replace("VASP", "VASP_not_converged", 1))
    assert_close(stored(load(path, **TYPE_MAP).train), list(map(expected, frames[1:])))
    for settings, problem in (({}, "from type 0"), ({"type_map": ["Mg"]}, "covers 0 to 0")):
        with pytest.raises(FrameError, match=problem):
            read(path, **settings)
    path.write_text(mtp_text(frames).replace("PlusStress", "Stress"))
    found, remarks = read(path, **TYPE_MAP)
    assert "stress" not in found[0] and "PlusStress" in remarks


@pytest.mark.parametrize(
    ("given", "energy", "length"),
    [
        (ATOMIC_UNITS, 1, 1),
        ({"energy": "eV"}, units.Hartree, units.Bohr),
        ({"energy": "eV", "length": "Bohr"}, units.Hartree, 1),
    ],
)
def test_n2p2_obeys_the_configs_units(tmp_path, given, energy, length):
    (path := tmp_path / "input.data").write_text(n2p2_text(frames := crystals()))
    found, remarks = read(path, units=given, keys={"energy": "of_another_file"})
    for name, factor in {"energy": energy, "positions": length, "cell": length, "forces": energy / length}.items():
        assert_close([frame[name] * factor for frame in found], list(stack(frames, name)))
    assert not remarks


def test_runner_2_names_its_columns(tmp_path):
    text = "begin position(3) element forces(3) charge\natom 0 0 0 H 1 2 3 9\nenergy 1\nend\n"
    (path := tmp_path / "a").write_text(text)
    assert read(path, units={"energy": "eV"})[0][0]["forces"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("written", "settings", "factor", "remark"),
    [
        ({"scaled": True}, TYPE_MAP, 1, "units metal"),
        ({"general": True, "style": "real"}, TYPE_MAP, KCAL, None),
        ({}, TYPE_MAP | {"units": {"energy": "kcal/mol"}}, KCAL, None),
        ({"kind": "element", "names": ["Mg", "O", "O", "Mg"], "style": "metal"}, {"type_map": ["H"]}, 1, None),
        ({"kind": "type element", "names": ["1 C", "2 C", "2 C", "1 C"]}, TYPE_MAP, 1, "LAMMPS's default"),
        ({"kind": "type mass", "names": ["1 24.3", "2 16", "2 16", "1 24.3"]}, {}, 1, "masses"),
    ],
)
def test_dumps_have_elements_units_and_no_energy(tmp_path, written, settings, factor, remark):
    (path := tmp_path / "a.dump").write_text(dump_text(frames := crystals(), **written))
    found, remarks = read(path, **settings)
    assert_close(found, [expected(a, energy=None, stress=None, forces=a.arrays["forces"] * factor) for a in frames])
    assert remark in remarks if remark else not remarks


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (dump_text(crystals()), r"data\.type_map"),
        (dump_text(crystals(), "mass", [15.035] * 4), "neither elements"),
        (dump_text(crystals(), style="lj"), "units lj"),
        (dump_text(crystals()).replace("ATOMS\n4", "ATOMS\n4000000000"), "from 1 to 1,000,000"),
        ("ITEM: TIMESTEP\n" + "0" * 200_000, "line is longer"),
    ],
    ids=range(5),
)
def test_dumps_that_are_refused(tmp_path, text, problem):
    (path := tmp_path / "a.dump").write_text(text)
    with pytest.raises(FrameError, match=problem):
        read(path)


def test_schnetpacks_units_are_those_of_the_chosen_property(tmp_path):
    atoms = crystals(1)[0]
    with ase.db.connect(path := tmp_path / "a.db") as database:
        data = {"energy": np.array([atoms.info["energy"] / KCAL]), "energy_U0": np.array([1.0])}
        data["forces"] = atoms.arrays["forces"] / KCAL
        data["stress"] = voigt_6_to_full_3x3_stress(atoms.info["stress"])[None]
        database.write(ase.Atoms(atoms.numbers, atoms.positions / 10, cell=atoms.cell[:] / 10, pbc=True), data=data)
        stated = {"energy": "kcal/mol", "energy_U0": "Ha", "forces": "kcal/mol/Ang", "stress": "eV/Ang/Ang/Ang"}
        database.metadata = {"_distance_unit": "nm", "_property_unit_dict": stated}
    assert_close(read(path)[0], [expected(atoms)])
    assert read(path, keys={"energy": "energy_U0"})[0][0]["energy"] == pytest.approx(27.211386)


def test_what_a_folder_yields(tmp_path):
    frames = crystals()
    for name, kind in {"a.aselmdb": "db", "trajectory": "traj", "ase.json": "json"}.items():
        ase.io.write(tmp_path / name, list(map(on_calculator, frames)), kind)
    np.savez(tmp_path / "metadata.npz", natoms=[4, 4, 4])
    texts = {f"{kind}.json": TEXTS[kind][0](frames) for kind in ("fitsnap", "mlearn")}
    texts |= {"cut.json": mptrj_text(frames)[:300], "input.data": n2p2_text(frames), "a.cfg": mtp_text(frames)}
    others = {"train.data": n2p2_text(frames), "md.dump": dump_text(frames), "a.aselmdb-lock": "", "b.cfg": "[a]"}
    others |= {"paper.json": '{"Dataset": {"Data": []}}', "run.json": '[{"structure": "fcc", "outputs": {}}]'}
    others |= {"relaxed.json": json.dumps({"structure": record("matpes", frames[0])["structure"]})}
    for name, text in (texts | others).items():
        (tmp_path / name).write_text(text)
    assert {path.name for path in search_folder(tmp_path)[0]} == {"a.aselmdb", "trajectory", *texts}
    for name, problem in {"run.json": "none of the layouts", "metadata.npz": "fairchem's index"}.items():
        with pytest.raises(InputError, match=problem):
            load(tmp_path / name)


def test_ases_json_is_a_container_whatever_its_start_and_the_case_of_its_name(tmp_path):
    atoms = crystals(1)[0]
    data = {"own_energy": atoms.info["energy"] / KCAL, "structure": "x" * 100_000}
    ase.db.connect(tmp_path / "a.json").write(atoms, data=data)
    (path := tmp_path / "b.JSON").write_text((tmp_path / "a.json").read_text(), "utf-8-sig", newline="\r\n")
    found, remarks = read(path, keys={"energy": "own_energy"}, units={"energy": "kcal/mol"})
    assert found[0]["energy"] == pytest.approx(atoms.info["energy"]) and not remarks


MISREAD = {
    "a.xsf": (b"# total energy = -1.0 eV\n\nATOMS\nH 0 0 0 1 0 0\n", "ænet"),
    "a.r": (b'<fpmd:simulation xmlns:fpmd="x">\n', "Qbox's Hartree"),
    "CONFIG": (b"title\n 2 0\nH 1\n0 0 0\n0 0 0\n9648.5 0 0\n", "DL_POLY's forces"),
    "a.gms": (b" GAMESS VERSION\n $CONTRL RUNTYP=OPTIMIZE $END\n", "first geometry"),
    "a.shelx": (b"TITL a 10.0 40.0 -5.0 0 0 1 (P1) n - 1\n", "enthalpy"),
    "a.bin": ((-10).to_bytes(8, "little", signed=True) + b"DUMPCUSTOM", "binary2txt"),
}


@pytest.mark.parametrize("name", MISREAD)
def test_what_ase_misreads_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(MISREAD[name][0])
    with pytest.raises(FrameError, match=MISREAD[name][1]):
        read(tmp_path / name)


def test_real_ani_2x_equals_h5py(outputs):
    found, remarks = read(path := outputs / "ani/ani2x_minimal.hdf5")
    with h5py.File(path, locking=False) as file:
        for name, key in {"numbers": "species", "positions": "coordinates", "energy": "energies"}.items():
            factor = units.Hartree if name == "energy" else 1
            np.testing.assert_allclose([frame[name] for frame in found], file["002"][key][()] * factor)
        np.testing.assert_allclose([frame["forces"] for frame in found], file["002/forces"][()] * units.Hartree)
    assert not remarks


def test_real_mlearn_equals_json_and_its_shear_is_where_the_cell_is_sheared(outputs):
    found, _ = read(path := outputs / "mlearn/Li_test.json")
    for frame, entry in zip(found, json.loads(path.read_text()), strict=True):
        np.testing.assert_allclose(frame["positions"], [site["xyz"] for site in entry["structure"]["sites"]], atol=1e-6)
        assert (frame["energy"], frame["forces"].tolist()) == (entry["outputs"]["energy"], entry["outputs"]["forces"])
    sheared = found[-3]
    assert sheared["cell"][2, 1] > 0.06
    assert sheared["stress"][3:] == pytest.approx([0.39595669 * KBAR, 0, 0])


def test_real_fitsnap_equals_json(outputs):
    path = outputs / "fitsnap/100_surface_relax.json"
    (data,) = json.loads(path.read_text().split("\n", 1)[1])["Dataset"]["Data"]
    atoms = ase.Atoms(data["AtomTypes"], data["Positions"], cell=data["Lattice"], pbc=True)
    stress = np.array([6438.73, 6438.73, 286.5, 0, 0, 0]) / 1.602176634e6
    assert_close(read(path)[0], [expected(atoms, energy=-555.359452, forces=np.array(data["Forces"]), stress=stress)])


def test_real_dump_and_n2p2_equal_ase(outputs):
    path = outputs / "lammps/traj.dump"
    images = ase.io.read(path, ":", "lammps-dump-text", specorder=TYPE_MAP["type_map"])
    assert_close(read(path, **TYPE_MAP)[0], list(map(expected, images)))
    if "runnerdata" in ase.io.formats.ioformats:  # not in the oldest ASE that is supported
        path = outputs / "n2p2/input.data"
        assert_close(read(path, units=ATOMIC_UNITS)[0], list(map(expected, ase.io.read(path, ":", "runnerdata"))))
