"""What follows from each kind of finding that a reader can make."""

import json

import pytest

from hvdtrain import InputError
from hvdtrain.config.loading import with_defaults
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.diagnosis import about_files
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.store.cache import DataCache
from hvdtrain.reporting.data_check import check_report
from hvdtrain.runtime.ranks import SingleProcess
from tests import samples
from tests.data_set_tools import crystals
from tests.data_tools import data_config


@pytest.fixture
def config_with(tmp_path, monkeypatch):
    """Makes the config of a file of four frames, whose reader gives each the findings listed for its number."""

    def config_with(findings, **data):
        real_read = formats.read

        def read(*arguments):
            for number, frame in enumerate(real_read(*arguments)):
                frame.findings += findings.get(number, [])
                yield frame

        monkeypatch.setattr(formats, "read", read)
        path = samples.write(tmp_path / "a.xyz", crystals(4))
        return data_config(path, cache=str(tmp_path / "cache"), **data)

    return config_with


def test_labels_are_left_out_and_so_is_a_frame_that_has_lost_them_all(config_with):
    fixed = Finding(Kind.OTHER_SURFACE, "have fixed atoms", ("forces", "stress"))
    overflow = Finding(Kind.UNUSABLE_LABEL, "overflow", ("energy",))
    config = config_with({0: [Finding(Kind.NOTE, "are odd")], 1: [fixed], 2: [fixed, overflow]})
    dataset = load_dataset(config, SingleProcess())
    assert dataset.train.rows.tolist() == [0, 1, 3]
    assert dataset.train.column("labelled").tolist() == [[True] * 3, [True, False, False], [True] * 3]
    warnings = " ".join(about_files(dataset.stores))
    assert "2 frames have fixed atoms." in warnings and "a.xyz, frame 2." in warnings
    report = json.loads(json.dumps(check_report(dataset, config, [2])))["train"]
    assert report["left_out"] == {"unconverged": 0, "lost_labels": 1}
    found = [(entry["kind"], entry["labels"], entry["frames"]) for entry in report["findings"]]
    assert found == [("note", [], 1), ("other_surface", ["forces", "stress"], 2), ("unusable_label", ["energy"], 1)]


@pytest.mark.parametrize("kind", [Kind.UNKNOWN_UNIT, Kind.PREDICTED])
def test_a_refusal_is_not_skipped_and_spares_a_use_of_the_geometry(config_with, kind):
    config = config_with({1: [Finding(kind, "are doubtful", ("energy",))]}, skip_unreadable=True)
    with pytest.raises(InputError, match=r"a.xyz: 1 frames are doubtful\."):
        load_dataset(config, SingleProcess())
    assert len(DataCache(config.data, 3.5, SingleProcess()).open(config.data.train).frames()) == 4


def test_files_that_lose_all_labels_are_refused_with_the_cause(config_with):
    config = config_with({number: [Finding(Kind.OTHER_SURFACE, "are excited")] for number in range(4)})
    with pytest.raises(InputError, match=r"No frame of data.train has a label .*4 frames are excited"):
        load_dataset(config, SingleProcess())


def test_an_unknown_length_unit_is_refused_for_any_use(config_with):
    config = config_with({1: [Finding(Kind.UNKNOWN_UNIT, "have no units")]}, skip_unreadable=True)
    with pytest.raises(InputError, match="have no units"):
        DataCache(config.data, 3.5, SingleProcess()).open(config.data.train)


def test_an_old_run_loses_only_the_labels_that_have_no_value(config_with):
    kinds = (Kind.OTHER_SURFACE, Kind.UNKNOWN_UNIT, Kind.PREDICTED, Kind.UNUSABLE_LABEL)
    config = config_with({number: [Finding(kind, kind.name)] for number, kind in enumerate(kinds)})
    dataset = load_dataset(with_defaults(config, {"data.old_rules": True}), SingleProcess())
    assert dataset.train.column("labelled").sum(axis=1).tolist() == [3, 3, 3, 0]
    assert sum("began before" in warning for warning in about_files(dataset.stores)) == 3
