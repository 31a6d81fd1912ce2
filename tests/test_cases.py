"""Every folder of cases/ gives its right value."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.targets import FORCES

CASES = Path(__file__).parent / "cases"
CAUSES = {
    "cp2k-pos-alone": "cell",
    "dump-types-unnamed": "data.type_map",
    "gaussian-standard-orientation": "orientation",
}
TEXT_CASES = [
    path.name
    for path in sorted(CASES.glob("*/"))
    if all(file.is_file() and b"\0" not in file.read_bytes() and file.suffix != ".bz2" for file in path.iterdir())
]
SAVED_AS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))
        return json.loads(Path("expected.json").read_text())

    return enter


def check(name, case, capsys):
    status, output = main(["check", "config.yaml", "--json"]), capsys.readouterr()
    if case["expect"] is None:
        assert status == 2 and CAUSES[name] in output.err
        return None
    assert status == 0, output.err
    train = json.loads(output.out)["train"]
    for field, value in case["expect"].items():
        np.testing.assert_allclose(train[field], value, rtol=1e-6, atol=1e-8, err_msg=field)
    return train


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*/")))
def test_case(name, enter, capsys, caplog):
    train = check(name, case := enter(name), capsys)
    also = case.get("also_expect", {})
    if "elements" in also:
        assert (train["elements"], train["labelled"]["energy"]) == (also["elements"], also["labelled_energy"])
    if "first_force" in also:
        frames = load_dataset(load_config("config.yaml"), SingleProcess()).train
        np.testing.assert_allclose(frames.labels(FORCES)[0], also["first_force"], atol=1e-5)
    if "warning_mentions" in also:
        assert any(also["warning_mentions"] in r.message for r in caplog.records if r.levelname == "WARNING")
    if then := case.get("then"):
        *earlier, last = (main(command.split()[1:]) for command in then["commands"])
        assert not any(earlier) and last == 2 and then.get("message_mentions", "label_") in capsys.readouterr().err


@pytest.mark.parametrize("program", SAVED_AS)
@pytest.mark.parametrize("name", TEXT_CASES)
def test_case_as_windows_saves_it(name, program, enter, capsys):
    case = enter(name)
    for file in Path().iterdir():
        file.write_bytes(SAVED_AS[program](file.read_text()))
    check(name, case, capsys)


def test_unconverged_steps_are_named_and_can_be_kept(enter, capsys, caplog):
    enter("outcar-unconverged-vasp6")
    for keep, frames, fate in (("false", 2, "left out"), ("true", 3, "kept, as data.keep_unconverged is set")):
        assert main(["check", "config.yaml", f"data.keep_unconverged={keep}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["train"]["frames"] == frames
        assert f"did not converge in 1 frame, {fate}: OUTCAR, frame 1." in caplog.text
