"""Ranks that were given different things refuse to start, and those with harmless differences train the same model."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from hvdtrain.config.schema import OptimizerConfig
from hvdtrain.models.saving import SavedModel
from tests import harness, samples


def setting(key, value):
    def change():
        config = json.loads(Path("c.yaml").read_text())
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
        Path("c.yaml").write_text(json.dumps(config))

    return change


def edited(name):
    """Changes the last digit of the first atom's x, so that the file keeps its size."""

    def change():
        lines = Path(name).read_text().split("\n")
        x = lines[2].split()[1]
        lines[2] = lines[2].replace(x, x[:-5] + str((int(x[-5]) + 1) % 10) + x[-4:], 1)
        Path(name).write_text("\n".join(lines))

    return change


def other_model():
    model = SavedModel.read("start.safetensors")
    replace(model, weights=dict(model.weights) | {"scale": 2 * model.weights["scale"]}).write(Path("start.safetensors"))


def moved_data():
    Path("train.xyz").rename("elsewhere.xyz")


FINE_TUNE = [setting("model", {"init_from": "start.safetensors"})]
MODEL = ["start.safetensors", "--set", "data.cache=../cache"]
EVALUATE = ["evaluate", *MODEL, "seven.xyz", "--predictions", "../out.xyz"]
SELECT = ["select", *MODEL, "--from", "seven.xyz", "--labelled", "one.xyz", "--count", "1", "--output", "../out.xyz"]

# The action, the changes on both hosts, the change on the second, and a part of the refusal.
REFUSED = {
    "rate": ("train", [], setting("optimizer.lr", 0.01), "optimizer.lr is 0.05 on rank 0, but 0.01 on rank 1"),
    "seed": ("check", [], setting("seed", 1), "seed is 0 on rank 0, but 1 on rank 1"),
    "loss": ("mixin", [], setting("loss.kind", "mae"), 'loss.kind is "mse" on rank 0, but "mae" on rank 1'),
    "batch": ("train", [], setting("training.batch_size", 5), "batch_size is 4 on rank 0, but 5 on rank 1"),
    "no test": ("train", [], setting("data.test", []), 'data.test is "a path" on rank 0, but [] on rank 1'),
    "version": ("version", [], lambda: None, 'hvdtrain is "9.0" on rank 0, but "9.1" on rank 1'),
    "training file": ("train", [], edited("train.xyz"), "on rank 1, train.xyz differs"),
    "validation file": ("check", [], edited("seven.xyz"), "on rank 1, seven.xyz differs"),
    "test file": ("mixin", [], edited("one.xyz"), "on rank 1, one.xyz differs"),
    "energies": ("train", [setting("data.reference_energies", "three.xyz")], edited("three.xyz"), "three.xyz differs"),
    "replay": ("train", [*FINE_TUNE, setting("replay.files", "three.xyz")], edited("three.xyz"), "three.xyz differs"),
    "missing file": ("train", [], moved_data, "On rank 1: There is no file ./train.xyz"),
    "glob with more": (
        "train",
        [setting("data.train", "t*.xyz")],
        lambda: shutil.copy("one.xyz", "two.xyz"),
        "on rank 1, two.xyz is among the data, but not on rank 0",
    ),
    "glob with fewer": ("train", [setting("data.train", "t*.xyz")], moved_data, "on rank 1, train.xyz is missing"),
    "starting model": ("train", FINE_TUNE, other_model, "the content of model.init_from (start.safetensors) is"),
    "evaluated model": (EVALUATE, [], other_model, "the model's fingerprint is"),
    "evaluated file": (EVALUATE, [], edited("seven.xyz"), "on rank 1, seven.xyz differs"),
    "selecting model": (SELECT, [], other_model, "the models' fingerprints is"),
    "labelled file": (SELECT, [], edited("one.xyz"), "on rank 1, one.xyz differs"),
    "calculator's model": ("calculate", [], other_model, "the model's fingerprint is"),
    "atoms": ("calculate", [], edited("one.xyz"), "The atoms of rank 1 differ from rank 0's"),
}
HARMLESS = [
    moved_data,
    setting("data.train", "elsewhere.xyz"),
    setting("seed", 0),
    setting("output", "unused"),
    setting("data.cache", "other-cache"),
    setting("cluster.interface", "ib9"),
    setting("model.kernels", "torch"),
    setting("training.max_edges", 60),
    setting("training.checkpoint_every", 7),
]


@pytest.fixture(scope="module")
def hosts(sample_data, unbroken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    cases = {name: (action, both, [second]) for name, (action, both, second, _) in REFUSED.items()}
    cases["harmless"] = ("train", [], HARMLESS)
    cases["default"] = (
        "train",
        [setting("optimizer", {"name": "adam"})],
        [setting("optimizer.lr", OptimizerConfig().lr)],
    )
    cases["one copy"] = ("check", [setting("data", {"train": f"{sample_data}/t*.xyz", "cache": f"{folder}/c"})], [])
    for name, (_, both, second) in cases.items():
        for rank, changes in enumerate([both, both + second]):
            host = shutil.copytree(sample_data, folder / name / str(rank))
            shutil.copy(unbroken / "model.safetensors", host / "start.safetensors")
            (host / "c.yaml").write_text(json.dumps(samples.config(".", "../run", data={"cache": "../cache"})))
            with contextlib.chdir(host):
                for change in changes:
                    change()
    (folder / "cases.json").write_text(json.dumps({name: case[0] for name, case in cases.items()}))
    harness.python_job(2, "tests.programs.unequal_hosts", folder).finish()
    return folder


def outcomes(folder):
    return [json.loads((folder / rank / "outcome").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_difference_is_refused_on_every_rank_and_nothing_is_written(hosts, name):
    for outcome in outcomes(hosts / name):
        assert REFUSED[name][3] in str(outcome["refusal"])
    assert sorted(path.name for path in (hosts / name).iterdir()) == ["0", "1"]


def test_a_value_that_equals_the_general_default_but_not_this_runs_is_refused(hosts):
    for outcome in outcomes(hosts / "default"):
        assert "optimizer.lr is 0.03 on rank 0, but 0.035 on rank 1" in str(outcome["refusal"])
    assert not (hosts / "default/run").exists()


def test_harmless_differences_train_the_same_model(hosts, unbroken):
    assert [outcome["refusal"] for outcome in outcomes(hosts / "harmless")] == [None, None]
    run = hosts / "harmless/run"
    harness.assert_close(harness.records(run, "validation"), harness.records(unbroken, "validation"))
    harness.assert_close(*(dict(SavedModel.read(folder).weights) for folder in (run, unbroken)))


def test_each_copy_of_a_file_is_hashed_once(hosts):
    assert outcomes(hosts / "one copy") == [{"refusal": None, "hashed": 1}] * 2  # two files between them
    assert [outcome["hashed"] for outcome in outcomes(hosts / "harmless")] == [3, 3]
