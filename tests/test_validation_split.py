"""Validation errors are honest: every kind of frame is measured, and none of them was trained on. Data is synthetic."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS

import hvdtrain
from hvdtrain import InputError
from hvdtrain.config.loading import load_config, with_defaults
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.data.trajectories import trajectory_starts
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training.new_run import plan_new_run
from tests import samples
from tests.data_tools import data_config, load


def rattled(random, size=0.1):
    atoms = bulk("Cu", a=3.6, cubic=True).repeat((2, 1, 1))
    atoms.positions += random.normal(0, size, atoms.positions.shape)
    return atoms


def steps_of(dynamics, random, steps):
    frames = []

    def keep():
        atoms = dynamics.atoms.copy()
        atoms.wrap()
        frames.append(samples.labelled(atoms, random))

    dynamics.atoms.calc = EMT()
    dynamics.attach(keep)
    dynamics.run(steps=steps - 1)
    return frames


@pytest.fixture(scope="module")
def md():
    random = np.random.RandomState(0)
    return steps_of(VelocityVerlet(rattled(random, 0.2), 8 * units.fs), random, 200)


def relaxation(seed):
    random = np.random.RandomState(seed)
    return steps_of(BFGS(rattled(random, 0.15), logfile=None), random, 12)


def stretches(rows):
    return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)


def test_trajectories_are_told_from_independent_rattles(md, tmp_path):
    random = np.random.RandomState(1)
    rattles = [samples.labelled(rattled(random), random) for _ in range(40)]
    assert trajectory_starts(load(samples.write(tmp_path / "a.xyz", rattles)).train).all()
    assert trajectory_starts(load(samples.write(tmp_path / "b.xyz", md)).train).nonzero()[0].tolist() == [0]
    for step, atoms in enumerate(md[:20]):
        samples.write(tmp_path / f"step-{step:02d}.xyz", [atoms])
    assert trajectory_starts(load(f"{tmp_path}/step-*.xyz").train).nonzero()[0].tolist() == [0]


def test_md_is_held_out_in_blocks_that_make_up_the_fraction(md, tmp_path):
    path = samples.write(tmp_path / "md.xyz", md)
    chosen = {tuple(load(path, validation=0.1, split_seed=seed).validation.rows) for seed in range(8)}
    assert len(chosen) > 3
    assert all([len(block) for block in stretches(np.array(rows))] == [10, 10] for rows in chosen)


def test_one_short_trajectory_gives_its_end(md, tmp_path):
    assert load(samples.write(tmp_path / "a.xyz", md[:30]), validation=0.1).validation.rows.tolist() == [27, 28, 29]


@pytest.mark.parametrize("lengths", [(1, 21), (45, 5), (20, 20), (30, 30, 30)])
@pytest.mark.parametrize("others", [0, 150])
def test_validation_never_takes_most_of_a_few_short_trajectories(md, tmp_path, lengths, others):
    """The same holds if they are one config_type among many other frames."""
    random = np.random.RandomState(0)
    for number, length in enumerate(lengths):
        steps = [atoms.copy() for atoms in md[50 * number :][:length]]
        for atoms in steps:
            atoms.info["config_type"] = "md"
        samples.write(tmp_path / f"{number}.xyz", steps)
    if others:
        samples.write(tmp_path / "others.xyz", [samples.labelled(rattled(random), random) for _ in range(others)])
    for seed in range(25):
        held = load(f"{tmp_path}/*.xyz", validation=0.1, split_seed=seed).validation.rows
        assert 0 < np.count_nonzero(held < sum(lengths)) <= 0.4 * sum(lengths)


def test_a_relaxation_stays_on_one_side(tmp_path):
    files = [str(samples.write(tmp_path / f"{seed}.xyz", relaxation(seed))) for seed in range(8)]
    for seed in range(5):
        dataset = load(files, validation=0.25, split_seed=seed)
        trained, held_out = ({path for path, _ in split.by_file()} for split in (dataset.train, dataset.validation))
        assert trained and held_out and not trained & held_out


@pytest.mark.parametrize("fraction", [0.02, 0.1, 0.9])
def test_every_config_type_with_enough_frames_is_on_both_sides(tmp_path, fraction):
    frames = copper_gold_frames(40, seed=0)
    for atoms, name in zip(frames, ["hot"] * 5 + ["surface"] * 6 + ["bulk"] * 29, strict=True):
        atoms.info["config_type"] = name
    path = samples.write(tmp_path / "a.xyz", frames)
    for seed in range(10):
        dataset = load(path, validation=fraction, split_seed=seed)
        assert set(dataset.train.column("config_type")) == set(dataset.validation.column("config_type")) == {0, 1, 2}


def test_the_surfaces_of_mlearn_silicon_are_validated(real_data):
    """That file has no config_type. All its other frames have 63 or 64 atoms."""
    for seed in range(10):
        dataset = load(real_data.parent / "benchmarks/mlearn/Si_train.xyz.xz", validation=0.1, split_seed=seed)
        surfaces = [
            np.isin(split.column("atoms"), (63, 64), invert=True) for split in (dataset.train, dataset.validation)
        ]
        assert surfaces[0].sum() + surfaces[1].sum() == 12 and surfaces[0].any() and surfaces[1].any()


def test_rare_elements_and_labels_stay_in_training(sample_data):
    seen, sizes = set(), []
    for seed in range(30):
        dataset = load(sample_data / "train.xyz", validation=0.8, split_seed=seed)
        train, validation = dataset.train, dataset.validation
        assert list(train.first_frames_by_element()) == [3, 29, 79] and train.column("labelled").any(axis=0).all()
        assert sorted([*train.rows, *validation.rows]) == list(range(23))
        seen.add(tuple(train.rows)), sizes.append(len(validation))
    assert len(seen) > 20 and np.mean(sizes) == pytest.approx(18, abs=1.5)


def test_the_split_of_the_first_release_keeps_rare_elements_in_training(sample_data):
    for seed in range(10):
        config = data_config(sample_data / "train.xyz", validation=0.8, split_seed=None)
        config = with_defaults(config, {"data.old_rules": True, "seed": seed})
        train = load_dataset(config, SingleProcess()).train
        assert len(train) == 5 and list(train.first_frames_by_element()) == [3, 29, 79]
    with pytest.raises(InputError, match="split_seed is null"):
        load(sample_data / "train.xyz", validation=0.8, split_seed=None)


@pytest.mark.parametrize("split", ["test", "validation"])
def test_frames_of_a_held_out_file_are_taken_out_of_training(tmp_path, split):
    frames = copper_gold_frames(20, seed=0)
    train, other = samples.write(tmp_path / "a.xyz", frames), samples.write(tmp_path / "b.xyz", frames[3:7])
    dataset = load(train, **{split: str(other)})
    assert dataset.train.rows.tolist() == [0, 1, 2, *range(7, 20)] and dataset.taken_out["train"] == 4
    with pytest.raises(InputError, match=f"Every frame of data.train is also in data.{split}"):
        load(other, **{split: str(other)})
    old = with_defaults(data_config(train, **{split: str(other)}), {"data.old_rules": True})
    assert len(load_dataset(old, SingleProcess()).train) == 20


def test_training_frames_in_a_validation_file_are_not_validated_on(tmp_path):
    frames = copper_gold_frames(12, seed=0)
    train, validation = samples.write(tmp_path / "a.xyz", frames[:8]), samples.write(tmp_path / "b.xyz", frames[5:])
    dataset = load(train, validation=str(validation))
    assert (len(dataset.train), dataset.validation.rows.tolist()) == (8, [3, 4, 5, 6])
    assert dataset.taken_out == {"train": 0, "validation": 3, "test": 0}


def test_a_frame_that_was_trained_on_never_moves_to_validation(tmp_path):
    """Training needs the first lithium frame whatever its draw. Later there are others that could take its place."""
    random = np.random.RandomState(0)
    lithium = [samples.labelled(samples.dimer(2 + n / 3, "LiAu"), random) for n in (0, 3, 1, 4, 2)]
    first = samples.write(tmp_path / "a.xyz", [*copper_gold_frames(8, seed=0), lithium[0]])
    added = samples.write(tmp_path / "b.xyz", [atoms for rare in lithium[1:] for atoms in (rare, samples.dimer(2.4))])
    files = [str(first), str(added)]
    seed = next(seed for seed in range(50) if 8 in load(files, validation=0.5, split_seed=seed).validation.rows)

    data = {"train": str(first), "validation": 0.5, "split_seed": seed, "test": []}
    hvdtrain.train(samples.config("", tmp_path / "first", data=data, training={"epochs": 1}))
    trained = load(first, validation=0.5, split_seed=seed).train.rows
    further = samples.config(
        "", tmp_path / "next", data=data | {"train": files}, model={"init_from": str(tmp_path / "first")}
    )
    for changes in ([], ["data.split_seed=77"], ["data.validation=0.9"]):
        validation = plan_new_run(load_config(further, changes), SingleProcess()).dataset.validation
        assert 8 in trained and len(validation) and not set(validation.rows) & set(trained)

    assert hvdtrain.train(further, ["training.epochs=1", "training.max_time=0.001s"]).state == "stopped"
    assert hvdtrain.train(further, ["training.epochs=1"]).state == "finished"  # on the same split, or it is refused


def test_copies_of_a_step_stay_together(md, tmp_path):
    ase.io.write(tmp_path / "a.xyz", md[:120]), ase.io.write(tmp_path / "b.xyz", md[63:])
    for seed in range(5):
        dataset = load(f"{tmp_path}/*.xyz", validation=0.2, split_seed=seed)
        assert len(dataset.validation)
        assert not set(dataset.train.column("geometry")) & set(dataset.validation.column("geometry"))
