"""Every folder of cases/ gives its right value."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.reading import formats
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.targets import FORCES

CASES = Path(__file__).parent / "cases"
FURTHER_FIELDS = {
    "message_mentions",
    "log_mentions",
    "warning_mentions",
    "elements",
    "labelled_energy",
    "first_force",
    "all_periodic",
    "last_frame_positions",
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


def check(case, capsys, caplog):
    further = case.get("also_expect", {})
    assert further.keys() <= FURTHER_FIELDS
    status, output = main(["check", "config.yaml", "--json"]), capsys.readouterr()
    if case["expect"] is None:
        assert status == 2
        assert further["message_mentions"] in output.err
        return
    assert status == 0, output.err
    train = json.loads(output.out)["train"]
    for field, value in case["expect"].items():
        if isinstance(value, dict):
            assert train[field] == pytest.approx(value, rel=1e-6, abs=1e-8), field
        else:
            np.testing.assert_allclose(train[field], value, rtol=1e-6, atol=1e-8, err_msg=field)
    if "elements" in further:
        assert train["elements"] == further["elements"]
    if "labelled_energy" in further:
        assert train["labelled"]["energy"] == further["labelled_energy"]
    if "log_mentions" in further:
        assert further["log_mentions"] in caplog.text
    if "warning_mentions" in further:
        warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
        assert any(further["warning_mentions"] in warning for warning in warnings)
    check_frames(further)


def check_frames(further):
    """The fields that the output of `check` does not show."""
    if "first_force" in further:
        frames = load_dataset(load_config("config.yaml"), SingleProcess()).train
        np.testing.assert_allclose(frames.labels(FORCES)[0], further["first_force"], atol=1e-5)
    if "all_periodic" in further:
        assert all(frame.pbc.all() for frame in frames_as_read()) == further["all_periodic"]
    if "last_frame_positions" in further:
        np.testing.assert_allclose(frames_as_read()[-1].positions, further["last_frame_positions"], atol=1e-6)


def frames_as_read():
    frames = []
    for path in load_config("config.yaml").data.train:
        frames.extend(formats.read(Path(path), ReadingConfig()))
    return frames


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*/")))
def test_case(name, enter, capsys, caplog):
    case = enter(name)
    check(case, capsys, caplog)
    if then := case.get("then"):
        *earlier, last = (main(command.split()[1:]) for command in then["commands"])
        assert not any(earlier) and last == 2 and then.get("message_mentions", "label_") in capsys.readouterr().err


@pytest.mark.parametrize("program", SAVED_AS)
@pytest.mark.parametrize("name", TEXT_CASES)
def test_case_as_windows_saves_it(name, program, enter, capsys, caplog):
    case = enter(name)
    for file in Path().iterdir():
        file.write_bytes(SAVED_AS[program](file.read_text()))
    check(case, capsys, caplog)


def test_unconverged_steps_are_named_and_can_be_kept(enter, capsys, caplog):
    enter("outcar-unconverged-vasp6")
    for keep, frames, fate in (("false", 2, "left out"), ("true", 3, "kept, as data.keep_unconverged is set")):
        assert main(["check", "config.yaml", f"data.keep_unconverged={keep}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["train"]["frames"] == frames
        assert f"did not converge in 1 frame, {fate}: OUTCAR, frame 1." in caplog.text
