import json
import random
import re
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.config import other_trainers
from hvdtrain.config.loading import all_keys, as_yaml, load_config, with_defaults
from hvdtrain.config.presets import preset_defaults
from hvdtrain.config.reference import key_tables
from hvdtrain.config.units import unit_factor
from hvdtrain.config.values import seconds
from hvdtrain.config.yaml_reader import read_yaml

BASE = "output: run\ndata:\n  train: a.xyz\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_values_that_yaml_1_1_misreads(load):
    config = load(
        BASE + "  reference_energies: {No: -1, 7: -2e0}\noptimizer: {lr: 1e-3}\nseed: 010\n"
        "training:\n  max_time: 12:00:00\n  epochs: 1e3\nmodel: {parity: yes}\n"
    )
    assert config.data.reference_energies == {"No": -1, "N": -2}
    assert (config.optimizer.lr, config.seed, config.training.epochs, config.model.parity) == (1e-3, 10, 1000, True)
    assert seconds(config.training.max_time) == 12 * 3600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(load, encoding):
    assert load(("# in Å\n" + BASE).replace("\n", "\r\n"), encoding=encoding) == load(BASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  cutof: 4\n", r"line 5: unknown key model.cutof. The nearest valid name is model.cutoff"),
        ("epochs: 4\n", r"line 4: unknown key epochs. Did you mean training.epochs"),
        ("  per_file: {a: {unit: {}}}\n", r"line 4: .* nearest valid name is data.per_file.a.units"),
        ("output: other\n", r"line 4: output is already set on line 1"),
        ("model:\n\tcutoff: 4\n", r"line 5: .*tabs"),
        ("model: {cutoff: -1}\n", r"line 4: model.cutoff must be greater than 0, but is -1"),
        ("model:\n  cutoff: 4,5\n", r"line 5: model.cutoff must be a valid number"),
        ("model: {cutoff: '4'}\n", r"line 4: .* without quotes"),
        ("seed:\xa01\nloss: {}\n", r"no-break space"),
        ("training: {epochs: true}\n", r"line 4: training.epochs must be a valid integer"),
        ("training: {max_time: 90}\n", r"line 4: training.max_time must be a duration with its unit"),
        ("training: {max_time: 12:00}\n", r"line 4: training.max_time must be a duration"),
        ("  validation: 1.5\n", r"line 4: data.validation must be a fraction"),
        ("  units: {energy: kcal}\n", r"line 4: data.units.energy must be one of .*kcal/mol"),
        ("  test: *.xyz\n", r"line 4: .*in quotes"),
        ("seed: !!python/object/apply:os.getpid []\n", r"line 4: the tag .* is not supported"),
        ("seed: " + "[" * 5000, r"line 4: nested deeper"),
        ("seed: &a [*a]\n", r"line 4: with aliases expanded"),
        ("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, r"line 5: nested deeper"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(29)), "aliases expanded"),
        ("seed: [" + "1," * 1_900_000 + "]", "too long: a config may hold"),
        ("  reference_energies: {1: -13.6, H: -13.6}\n", "each element once"),
        ("#" * 5_000_000, "too large for a config"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_give_the_line_and_the_cure(load, text, message):
    with pytest.raises(InputError, match=message):
        load(BASE + text)


def test_merged_sections_may_be_overridden(load):
    config = load(BASE + "loss: &first {energy: 2, forces: 3}\nsecond_stage: {<<: *first, forces: 4, start: 1}\n")
    assert config.second_stage.weights == {"energy": 2, "forces": 4}


def test_required_keys(load):
    with pytest.raises(InputError, match=r"(?s)output is required.*data.train is required"):
        load("")


def test_overrides(load):
    config = load(BASE, "model.radial_hidden=[4, 4]", "optimizer.lr=1e-4", "data.train=x=y.xyz")
    assert (config.model.radial_hidden, config.optimizer.lr, config.data.train) == ([4, 4], 1e-4, ["x=y.xyz"])
    with pytest.raises(InputError, match=r"argument training.epoch=3: unknown key"):
        load(BASE, "training.epoch=3")
    with pytest.raises(InputError, match="KEY=VALUE"):
        load(BASE, "epochs")


def test_the_written_config_reads_back_equal(load):
    config = load_config({"output": "1e3", "data": {"train": [Path("null"), "*.xyz", "nULL", "a: b", "No"]}})
    assert load(as_yaml(config)) == config


def test_units_and_durations():
    assert unit_factor("energy", "KCAL/MOL") == pytest.approx(0.0433641, rel=1e-5)
    assert unit_factor("stress", "-kbar") == pytest.approx(-1 / 1602.1766, rel=1e-6)
    assert unit_factor("stress", "Ry/Bohr^3") == pytest.approx(91.8158, rel=1e-5)
    for spelling in ("kcal/mol/Ang", "kcal/(mol*Å)", "kilocalorie_per_mole / angstrom", "kcal mol-1/A"):
        assert unit_factor("forces", spelling) == pytest.approx(0.0433641, rel=1e-5)
    assert unit_factor("forces", "a.u.") == pytest.approx(51.42207, rel=1e-6)
    assert [seconds(text) for text in ("90s", "1h30m", "2-01:00:30", "0.5 d")] == [90, 5400, 176430, 43200]


def test_random_json_reads_as_json_does():
    generator = random.Random(0)

    def value(depth):
        kind = generator.randrange(6 if depth else 4)
        if kind > 3:
            items = [value(depth - 1) for _ in range(generator.randrange(4))]
            return items if kind == 4 else {f"k{place}": item for place, item in enumerate(items)}
        text = "".join(generator.choices("aNo01e-:#*\\\"'é ", k=generator.randrange(6)))
        number = generator.gauss(0, 1) * 10 ** generator.randint(-20, 20)
        return [text, number, generator.randint(-999, 999), generator.choice([None, True, False])][kind]

    for _ in range(300):
        expected = value(4)
        assert read_yaml(json.dumps(expected), "test")[0] == expected


def test_random_damage_is_read_or_refused_but_never_crashes(load):
    generator = random.Random(1)
    text, refused = as_yaml(load(BASE)), 0
    for _ in range(300):
        place = generator.randrange(len(text))
        try:
            load(text[:place] + generator.choice("\t\n:-[]{}&*!|>'\"%@`#?, \0\x85é") + text[place + 1 :])
        except InputError as error:
            assert "c.yaml" in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert load_config(path).data.train


def test_the_reference_is_generated_from_the_schema():
    page = (Path(__file__).parents[1] / "docs/config.md").read_text()
    assert page.endswith(key_tables()), "run `python -m hvdtrain.config.reference docs/config.md`"


def test_the_commented_config_shows_the_defaults(tmp_path):
    configs = Path(__file__).parents[1] / "configs"
    lines = (configs / "commented.yaml").read_text().splitlines()[2:]
    (tmp_path / "all.yaml").write_text("\n".join(line.removeprefix("# ") for line in lines))
    preset = preset_defaults("nequip", "balanced")
    minimal = with_defaults(load_config(configs / "minimal.yaml"), preset).model_dump()
    for path in (configs / "commented.yaml", tmp_path / "all.yaml"):
        assert with_defaults(load_config(path), preset).model_dump() == minimal


@pytest.mark.parametrize(
    ("text", "command", "hints"),
    [
        (
            "name: a\nmodel: MACE\ntrain_file: a.xyz\nr_max: 5.0\nmax_L: 1\nE0s: average\nseed: 1\namsgrad: true\n",
            "mace_run_train",
            ["r_max → model.cutoff", "max_L → model.l_max", "train_file → data.train", "none for amsgrad"],
        ),
        (
            "root: results\nr_max: 4.0\nnum_layers: 4\nl_max: 1\ndataset_file_name: a.xyz\nn_train: 100\n",
            "nequip-train",
            ["r_max → model.cutoff", "num_layers → model.layers", "dataset_file_name → data.train"],
        ),
        (
            "run: [train]\ndata:\n  split_dataset: {file_path: a.xyz}\ntrainer: {max_epochs: 5}\n"
            "training_module:\n  model:\n    r_max: ${cutoff_radius}\n",
            "nequip-train",
            ["model.r_max → model.cutoff", "file_path → data.train", "trainer.max_epochs → training.epochs"],
        ),
    ],
)
def test_another_trainers_config_is_recognised(load, text, command, hints):
    with pytest.raises(InputError, match=f"is a config of {command}") as error:
        load(text)
    assert all(hint in str(error.value) for hint in hints)


def test_another_trainers_key_gets_ours_and_all_of_those_exist(load):
    with pytest.raises(InputError, match=r"key for that is model\.cutoff"):
        load(BASE + "model: {r_max: 5}\n")
    known = {".".join(path) for path, _ in all_keys()}
    for ours in (*other_trainers._MACE.keys.values(), *other_trainers._NEQUIP.keys.values()):
        assert re.match(r"model\.options|[\w.]+", ours)[0] in known
