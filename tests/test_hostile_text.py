"""Text that would take endlessly to read, or would steer the terminal."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.data.example import copper_gold_frames
from tests import samples
from tests.data_tools import load

CASES = Path(__file__).parent / "cases"
STARTS = {
    "a.xyz": b'1\nProperties=species:S:1:pos:R:3 energy=-1.0 pbc="F F F"\nH 0 0 0\n',
    "a.json": (CASES / "json-fitsnap/frame.json").read_bytes(),
    "OUTCAR": (CASES / "outcar-nwrite0/OUTCAR").read_bytes(),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", STARTS)
def test_endless_blank_lines_are_refused(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(STARTS[name] + b"\n" * 2**24))
    with pytest.raises(InputError, match=f"{name}.*blank lines"):
        load(tmp_path / name)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_a_small_file_that_unpacks_without_end_is_refused(tmp_path, pack):
    (tmp_path / "OUTCAR").write_bytes(pack(STARTS["OUTCAR"] + (b"x" * 39 + b"\n") * 200_000))
    with pytest.raises(InputError, match="unpack it first"):
        load(tmp_path / "OUTCAR")


@pytest.mark.parametrize(
    "override",
    ["seed=" + "[" * 20_000, "x" * 20_000, "x" * 20_000 + "=1", "seed=" + "x" * 20_000, "seed=*" + "x" * 20_000],
)
def test_a_huge_override_gets_one_short_line(override):
    with pytest.raises(InputError) as error:
        load_config({"output": "run", "data": {"train": "a.xyz"}}, [override])
    assert len(str(error.value)) < 500 and "\n" not in str(error.value)


@pytest.mark.full
def test_escape_sequences_in_names_are_shown_as_text(tmp_path, capsys):
    frames = copper_gold_frames(12, seed=0)
    for atoms in frames:
        atoms.info |= {"config_type": "a\x1b[2Jb", "head": "c\x1b]0;d\x07"}
    frames[0].info["config_type"] = "plain"
    path, run = samples.write(tmp_path / "e\x1b[1m.xyz", frames), tmp_path / "run"
    config = samples.config("", run, data={"train": str(path), "validation": 0.2, "test": []}, training={"epochs": 1})
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    # In a process of its own, since pytest takes over the log here.
    log = subprocess.run([sys.executable, "-m", "hvdtrain", tmp_path / "c.yaml"], capture_output=True, text=True)
    assert log.returncode == 0
    outputs = [log.stdout + log.stderr]
    refused = ["check", tmp_path / "c.yaml", "data.config_type_weights={other: 2}"]
    for command in (["evaluate", run, path], ["info", run], ["compare", run, run], refused):
        main(list(map(str, command)))
        outputs.append("".join(capsys.readouterr()))
    assert not any(character in output for output in outputs for character in "\x1b\x07")
    assert r"a\x1b[2Jb" in outputs[1] and r"a\x1b[2Jb" in outputs[-1]
