"""The store is keyed on content, is the same from any number of ranks, and survives kills and races."""

import gc
import inspect
import json
import os
import shutil
import sys
import time
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import ase.io
import numpy as np
import pytest

import hvdtrain
from hvdtrain import InputError
from hvdtrain.config import schema
from hvdtrain.config.units import unit_factor
from hvdtrain.data import batches, plan
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.labels import Labeller
from hvdtrain.data.store import leases, parser_version
from hvdtrain.data.store.parser_version import parser_code
from hvdtrain.data.store.tables import table_rows
from hvdtrain.runtime.errors import ExplainedError
from tests import harness, samples
from tests.data_tools import load


def stores(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


def test_an_edit_that_keeps_size_and_time_rebuilds_the_cache(tmp_path):
    path = tmp_path / "a.xyz"
    text = "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy=-1.5\nH 0 0 0 0 0 0\nH 0 0 1 0 0 0\n"
    path.write_text(text)
    before, first = path.stat(), load(path).train
    built = (first.store.folder / "index.bin").stat()
    assert (load(path).train.store.folder / "index.bin").stat().st_mtime_ns == built.st_mtime_ns
    path.write_text(text.replace("-1.5", "-1.6"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(path).train.column("energy").tolist() == [-1.6]
    assert load(path, units={"energy": "meV"}).train.column("energy").tolist() == [-0.0016]
    assert load(path, cutoff=0.9).train.column("edges").tolist() == [0]


def test_a_damaged_store_is_rebuilt_and_nothing_is_written_beside_the_data(sample_data, tmp_path):
    listing = sorted(sample_data.iterdir())
    table = load(sample_data / "seven.xyz", cache=tmp_path).train.store.folder / "atoms.bin"
    whole = table.read_bytes()
    table.unlink()
    table.write_bytes(whole[:-48])
    load(sample_data / "seven.xyz", cache=tmp_path)
    assert (table.read_bytes(), table.parents[1], sorted(sample_data.iterdir())) == (whole, tmp_path, listing)
    with pytest.raises(InputError, match=r"Set data.cache to a writable folder"):
        load(sample_data / "seven.xyz", cache=table / "below-a-file")


@pytest.mark.full
def test_four_ranks_and_a_second_job_on_a_cold_cache_with_one_killed(tmp_path):
    frames = samples.mixed_frames(300, seed=2)
    for place, atoms in enumerate(frames):
        atoms.info["config_type"] = f"kind{place // 70}"
    (tmp_path / "a.xyz").write_text(samples.write(tmp_path / "a.xyz", frames).read_text() * 12)
    ase.io.write(tmp_path / "b.traj", frames[:50])
    files, cache = [str(tmp_path / "a.xyz"), str(tmp_path / "b.traj")], tmp_path / "cache"
    data = {"train": files, "validation": 0, "cache": str(cache)}
    (tmp_path / "c.yaml").write_text(json.dumps({"output": "unused", "data": data, "model": {"cutoff": 3.5}}))

    def start(ranks, mode):
        return harness.python_job(ranks, "tests.programs.counted_check", mode, tmp_path, cwd=tmp_path)

    victim = start(None, "stall")
    harness.wait_until((tmp_path / "stalled").exists)
    survivor = start(4, "count")
    assert "Another job is preparing" in survivor.process.stdout.readline()
    victim.kill()
    victim.finish(-9)
    survivor.finish()

    parsed = [int(path.read_text()) for path in tmp_path.glob("parsed.*")]
    assert (len(parsed), sum(parsed)) == (4, 3650) and min(parsed) > 300
    (shared,), alone = stores(cache), load(files, cache=tmp_path / "alone").train.store.folder
    assert {p.name: p.read_bytes() for p in shared.iterdir()} == {p.name: p.read_bytes() for p in alone.iterdir()}


def test_ase_does_not_broadcast_when_mpi4py_is_imported(tmp_path):
    """ASE takes any module of that name for MPI. This one is rank 1 of 2, and has no working collective."""
    (tmp_path / "mpi4py.py").write_text("class MPI:\n    class COMM_WORLD:\n        rank, size = 1, 2\n")
    random = np.random.RandomState(0)
    atoms = samples.labelled(samples.crystal(random), random)
    atoms.calc = ase.calculators.singlepoint.SinglePointCalculator(atoms, energy=1.0, forces=atoms.arrays["forces"])
    atoms.info = {}
    for name in ("a.traj", "b.db"):
        ase.io.write(tmp_path / name, [atoms] * 2)
    code = (
        "import mpi4py, ase.parallel; from tests.data_tools import load\n"
        "print(ase.parallel.world.size, len(load(['a.traj', 'b.db'], cache='cache').train))"
    )
    assert harness.Job(None, sys.executable, "-c", code, cwd=tmp_path).finish().stdout == "2 4\n"


@pytest.mark.parametrize("name", ["index.bin", "numbers.bin", "atoms.bin", "about.json", "checksums.json"])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_flipped_bit_or_a_zeroed_block_is_found_and_the_store_rebuilt(sample_data, tmp_path, caplog, name, zeroed):
    path = load(sample_data / "seven.xyz", cache=tmp_path).train.store.folder / name
    whole = path.read_bytes()
    path.write_bytes(bytes(len(whole)) if zeroed else whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:])
    load(sample_data / "seven.xyz", cache=tmp_path)
    assert path.read_bytes() == whole and "is damaged, so it is prepared again" in caplog.text


@pytest.mark.parametrize(("name", "place"), [("atoms.bin", 30), ("index.bin", 40), ("index.bin", 5)])
def test_damage_during_a_run_is_found_when_the_frame_is_read(sample_data, tmp_path, name, place):
    frames = load(sample_data / "seven.xyz", cache=tmp_path).train
    frames.store.read(frames.rows)
    np.memmap(frames.store.folder / name, np.uint8, "r+")[place] ^= 1
    with pytest.raises(ExplainedError, match="Your own files are not at fault"):
        frames.store.read(frames.rows)


def test_another_version_of_a_parser_rebuilds_the_store(sample_data, tmp_path, monkeypatch):
    ase.io.write(tmp_path / "a.traj", ase.io.read(sample_data / "one.xyz"))
    before = load(tmp_path / "a.traj").train.store.folder
    real = metadata.distributions
    monkeypatch.setattr(
        metadata, "distributions", lambda name: [Mock(version="99")] if name == "ase" else real(name=name)
    )
    assert load(tmp_path / "a.traj").train.store.folder != before


@pytest.fixture
def package(tmp_path):
    """A copy of hvdtrain's source, to edit."""
    return shutil.copytree(Path(hvdtrain.__file__).parent, tmp_path / "hvdtrain", ignore=lambda *_: ["__pycache__"])


def file_of(item, package):
    return package / Path(inspect.getfile(item)).relative_to(Path(hvdtrain.__file__).parent)


def test_edits_that_cannot_change_a_store_do_not_rebuild_it(package):
    for module in (hvdtrain, batches, plan, schema):
        with file_of(module, package).open("a") as file:
            file.write('__version__ = "99"\n')
    labels = file_of(Labeller, package)
    labels.write_text("# A comment.\n" + labels.read_text().replace('"""', '"""Reworded. ', 1))
    assert parser_code.__wrapped__(package) == parser_code()


@pytest.mark.parametrize("item", [Labeller, formats.FORMATS[3].read, unit_factor, table_rows])
def test_a_change_in_parsing_rebuilds_the_store(package, item):
    with file_of(item, package).open("a") as file:
        file.write("FACTOR = 2\n")
    assert parser_code.__wrapped__(package) != parser_code()


def test_a_new_reader_and_then_a_change_in_it_rebuild_the_store(package):
    with file_of(formats, package).open("a") as file:
        file.write("from hvdtrain.data.reading import new\n")
    versions = {parser_code()}
    for factor in (1, 2):
        file_of(formats, package).with_name("new.py").write_text(f"FACTOR = {factor}\n")
        versions.add(parser_code.__wrapped__(package))
    assert len(versions) == 3


def of_another_release(path, cache, monkeypatch):
    with monkeypatch.context() as patch:
        for module in (leases, parser_version):
            patch.setattr(module, "parser_code", lambda: "another")
        return load(path, cache=cache)


def test_a_store_of_other_code_is_removed_once_no_job_has_it_open(sample_data, tmp_path, monkeypatch):
    running = of_another_release(sample_data / "seven.xyz", tmp_path, monkeypatch)
    old = running.train.store.folder
    old.with_suffix(".0123abcd.partial").mkdir()
    kept = load(sample_data / "seven.xyz", cache=tmp_path).train.store.folder
    assert old.exists() and old != kept
    del running
    gc.collect()
    load(sample_data / "three.xyz", cache=tmp_path)
    assert kept.exists() and not list(tmp_path.glob(f"{old.name}*"))


def test_the_store_of_an_edited_file_is_replaced_and_nothing_foreign_is_touched(sample_data, tmp_path):
    cache = tmp_path / "cache"
    foreign = [cache / name for name in ("notes/a", f"{'a' * 32}/index.bin", f"{'b' * 32}/a", f"{'b' * 32}.lease")]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
        os.utime(path, (2, 1))
    old = load(shutil.copy(sample_data / "seven.xyz", tmp_path / "a.xyz"), cache=cache).train.store.folder
    gc.collect()
    load(shutil.copy(sample_data / "three.xyz", tmp_path / "a.xyz"), cache=cache)
    assert not old.exists() and all(path.exists() for path in foreign)


@pytest.mark.parametrize(("days_since_read", "is_kept"), [(1, True), (40, False), (100, True)])
def test_a_store_without_a_lease_goes_if_it_is_known_to_be_long_unread(sample_data, tmp_path, days_since_read, is_kept):
    built = load(sample_data / "seven.xyz", cache=tmp_path).train.store.folder
    old, now = shutil.copytree(built, tmp_path / ("c" * 32)), time.time()
    os.utime(old / "about.json", (now - days_since_read * 86400, now - 100 * 86400))
    load(sample_data / "three.xyz", cache=tmp_path)
    assert old.exists() == is_kept
