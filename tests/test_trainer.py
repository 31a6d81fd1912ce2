"""The trainer on one process, against a loop written out by hand."""

import math
import time

import ase.io
import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain.config.loading import load_config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.distributed.sampler import assign_by_cost, epoch_order
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting import training_log
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training.setup import History, Setup
from hvdtrain.training.shares import Shares
from hvdtrain.training.state import TrainingState
from hvdtrain.training.step import Stepper
from tests import harness, samples

PENALTIES = {
    "mse": lambda error: error**2,
    "mae": torch.abs,
    "huber": lambda error: torch.where(error.abs() < 0.5, error**2 / 2, 0.5 * (error.abs() - 0.25)),
}


def loss_by_hand(model, frames, penalty):
    terms = {"energy": [], "forces": [], "stress": []}
    for atoms in frames:
        species = np.array([model.elements.index(symbol) for symbol in atoms.symbols])
        graph = Graph.join([species], [find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 3.5)], torch.float64)
        prediction = model(graph, torch.tensor([atoms.cell.volume or 1.0], dtype=torch.float64))
        for name, label in atoms.calc.results.items():
            error = (prediction[name] - torch.tensor(label, dtype=torch.float64)).flatten()
            terms[name].append(atoms.info.get("weight", 1) * penalty(error / (len(atoms) if name == "energy" else 1)))
    weights = {"energy": 2, "forces": 1, "stress": 3}
    return sum(weights[name] * torch.cat(parts).mean() for name, parts in terms.items() if parts)


@pytest.mark.parametrize(("kind", "optimizer_name"), [("mse", "Adam"), ("mae", "AdamW"), ("huber", "AdamW")])
def test_training_equals_a_plain_torch_loop(sample_data, tmp_path, kind, optimizer_name):
    config = samples.config(
        sample_data,
        tmp_path,
        data={"validation": 0},
        loss={"kind": kind, "huber_delta": 0.5},
        optimizer={"name": optimizer_name.lower(), "weight_decay": 0.05},
        schedule={"floor": 0.1},
        training={"epochs": 2, "clip_norm": 0.05, "ema_decay": 0.4},
    )
    saved = SavedModel.read(hvdtrain.Trainer(config).train().model)

    model = saved.recipe.build(seed=0)
    model.load_state_dict({name: saved.weights[name] for name in ("scale", "reference_energies")}, strict=False)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), weight_decay=0.05)
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    frames = ase.io.read(sample_data / "train.xyz", ":")
    batches = [epoch_order(23, 0, epoch)[start : start + 4] for epoch in range(2) for start in range(0, 23, 4)]
    for step, batch in enumerate(batches):
        cosine = 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 3) / 9)) / 2
        optimizer.param_groups[0]["lr"] = 0.05 * ((step + 1) / 3 if step < 3 else cosine)
        optimizer.zero_grad()
        loss_by_hand(model, [frames[place] for place in batch], PENALTIES[kind]).backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= min(1, 0.05 / norm)
        optimizer.step()
        decay = min(0.4, (step + 2) / (step + 11))
        average = {name: decay * average[name] + (1 - decay) * p.detach() for name, p in model.named_parameters()}
    harness.assert_close({name: saved.weights[name] for name in average}, average)


def test_the_ridge_follows_the_lowest_validation_loss_up_to_a_limit(sample_data, tmp_path, monkeypatch):
    limit = 2.0  # of the scale's square; random labels never get below the usual one
    monkeypatch.setattr("hvdtrain.training.step._NOISIEST_LOSS", limit)
    sections = {"optimizer": {"ridge": 0.01}, "schedule": {"name": "constant", "warmup_steps": 0}}
    config = samples.config(sample_data, tmp_path, **sections, training={"epochs": 3, "ema_decay": None})
    hvdtrain.train(config)
    saved = SavedModel.read(tmp_path)

    model = saved.recipe.build(seed=0)
    model.load_state_dict({name: saved.weights[name] for name in ("scale", "reference_energies")}, strict=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    frames, validation = (ase.io.read(sample_data / name, ":") for name in ("train.xyz", "seven.xyz"))
    losses = [limit * model.scale.item() ** 2]
    for epoch in range(3):
        for start in range(0, 23, 4):
            batch = [frames[place] for place in epoch_order(23, 0, epoch)[start : start + 4]]
            squares = sum(parameter.square().sum() for parameter in model.parameters())
            optimizer.zero_grad()
            (loss_by_hand(model, batch, PENALTIES["mse"]) + 0.01 * min(losses) * squares / 2).backward()
            optimizer.step()
        losses.append(loss_by_hand(model, validation, PENALTIES["mse"]).item())
    assert min(losses[1:3]) < losses[0]
    harness.assert_close([record["loss"] for record in harness.records(tmp_path, "validation")], losses[1:])


def test_balancing_beats_equal_counts_and_assigns_each_frame_once():
    random = np.random.RandomState(0)
    for ranks in (2, 3, 8):
        costs = random.lognormal(6, 1, 8 * ranks)
        loads = np.bincount(assign_by_cost(costs, ranks), costs, minlength=ranks)
        assert loads.sum() == pytest.approx(costs.sum())
        assert loads.max() < costs.reshape(ranks, -1).sum(axis=1).max()
        assert loads.max() <= 4 / 3 * max(costs.max(), costs.sum() / ranks)


def test_the_calculator_names_an_unknown_element_and_has_no_stress_for_a_molecule(sample_data, tmp_path):
    outcome = hvdtrain.train(samples.config(sample_data, tmp_path, training={"epochs": 1}))
    atoms = samples.dimer(2.4)
    atoms.calc = hvdtrain.Calculator(outcome.model, device="cpu")
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())
    with pytest.raises(NotImplementedError):
        atoms.get_stress()
    atoms.symbols[1] = "Xe"
    with pytest.raises(hvdtrain.InputError, match="atom 1: the element Xe is not in the training data"):
        atoms.get_forces()


def test_each_epoch_shows_where_time_went_and_slow_data_gets_advice_once(sample_data, tmp_path, monkeypatch, caplog):
    real_prepare = Shares.of_step
    monkeypatch.setattr(Shares, "of_step", lambda *arguments: time.sleep(0.1) or real_prepare(*arguments))
    monkeypatch.setattr(training_log, "_DOMINANT_SHARE", 0.01)  # so that a slow machine cannot hide the delay
    hvdtrain.train(samples.config(sample_data, tmp_path, training={"epochs": 3}))
    for record in harness.records(tmp_path, "train"):
        assert record["timing"].pop("frames_per_second") == pytest.approx(23 / record["seconds"])
        assert record["timing"].pop("least_busy") == record["timing"].pop("most_busy") == record["timing"]["compute"]
        assert record["timing"].keys() == {"data", "compute", "waiting", "update"}
        assert sum(record["timing"].values()) == pytest.approx(1)
    assert caplog.text.count("waiting for batches") == 1


def test_advice_follows_the_dominant_share():
    assert "training.batch_size" in training_log.advice({"data": 0.1, "waiting": 0.5})
    assert training_log.advice({"data": 0.1, "waiting": 0.1}) is None


def test_forward_and_backward_never_read_a_value_back(sample_data):
    """Meta tensors have no values, so whatever would make a GPU wait for the host raises."""
    config = load_config(samples.config(sample_data, "unused"))
    dataset = load_dataset(config, SingleProcess())
    recipe = Recipe.from_config(config, dataset.statistics.elements, 10.0)
    state = TrainingState(config, recipe, recipe.build().to("meta"), SingleProcess())
    setup, ranks = Setup(config, dataset, state, History({})), SingleProcess("meta")
    batches = Shares(setup, ranks, 1, lambda graph: None).of_step(0, dataset.train)
    gradient, (errors,) = Stepper(setup, ranks, total_steps=1)._gradient(batches)
    assert gradient.is_meta and errors.is_meta and gradient.shape == state.weights.flat.shape
