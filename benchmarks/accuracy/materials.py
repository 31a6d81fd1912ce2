"""Errors on crystals, the repulsive core, and what the default form of the model costs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms

import hvdtrain
from benchmarks.accuracy.scoring import describe, errors, train_for, without_core
from benchmarks.harness import REPOSITORY, Options, records
from benchmarks.inputs import ACAC, FORMS, MPTRJ, TIAL, data_file, frame_texts, model_m, write_frames
from hvdtrain.models.saving import SavedModel


def tial(options: Options) -> Iterator[str]:
    """TiAl from the data and a budget alone (7 minutes), on two threads."""
    return _with_defaults(TIAL, 7, options)


def mptrj(options: Options) -> Iterator[str]:
    """The same for 1,000 MPtrj crystals (4.5 minutes)."""
    return _with_defaults(MPTRJ, 4.5, options)


def _with_defaults(name: str, minutes: float, options: Options) -> Iterator[str]:
    train_file, test_file = write_splits(name, options)
    model, effort = train_for(minutes, {"data": {"train": train_file}}, options.folder / "job", options, threads=2)
    yield effort
    yield from describe("With the core", errors(model, test_file))
    yield from describe("Without it", errors(without_core(model), test_file))


def write_splits(name: str, options: Options) -> tuple[Path, Path]:
    """Write the training and test files. Every fifth frame is tested, unless it has an element that the others lack."""

    def elements(text: str) -> set[str]:
        return {line.split()[0] for line in text.splitlines()[2:]}

    frames = frame_texts(name, options)
    train = [text for number, text in enumerate(frames) if number % 5 != 4]
    known = set().union(*map(elements, train))
    test = [text for text in frames[4::5] if elements(text) <= known]
    test = options.size(test, quick=train)  # a few crystals share few elements
    return write_frames(options.folder / "train.xyz", train), write_frames(options.folder / "test.xyz", test)


def core(options: Options) -> Iterator[str]:
    """The energy of compressed L1₀ TiAl with and without the repulsive core, after six epochs."""
    train_file, _ = write_splits(TIAL, options)
    overrides = [f"data.train={train_file}", f"output={options.folder / 'run'}", f"device={options.device}"]
    overrides.append(f"training.epochs={options.size(6, quick=1)}")
    model_file = hvdtrain.train(REPOSITORY / "configs/material.yaml", overrides).model
    bare_file = options.folder / "bare.safetensors"
    without_core(SavedModel.read(model_file)).write(bare_file)
    percents = range(95, 29, options.size(-1, quick=-15))
    for label, file in {"With the core": model_file, "Without it": bare_file}.items():
        calculator = hvdtrain.Calculator(file, options.device)
        crystal = _energy_per_atom(calculator, 1.0)
        energies = {percent: _energy_per_atom(calculator, percent / 100) - crystal for percent in percents}
        shown = [f"{percent / 100}: {energy:.4g}" for percent, energy in energies.items() if percent % 5 == 0]
        yield f"{label}, in eV/atom by the scale of the cell: {', '.join(shown)}"
        yield f"  It rises at every step: {(np.diff(list(energies.values())) > 0).all()}"


def _energy_per_atom(calculator: hvdtrain.Calculator, scale: float) -> float:
    cell = scale * np.array([2.82, 2.82, 4.07])
    atoms = Atoms("TiAl", scaled_positions=[(0, 0, 0), (0.5, 0.5, 0.5)], cell=cell, pbc=True)
    return calculator.get_potential_energy(atoms) / len(atoms)


def forms(options: Options) -> Iterator[str]:
    """The default form of M beside nequip's, on the same batches and validation frames for each seed."""
    seeds = options.size((1, 2, 3), quick=(1,))
    for title, name, batch_size, epochs in [("Acetylacetone", ACAC, 10, 10), ("MPtrj", MPTRJ, 8, 3)]:
        data = data_file(name, options)
        for label, form in FORMS.items():
            config = model_m(data, batch_size, options, options.size(epochs, quick=1), **form)
            config["data"]["validation"] = 0.2
            by_seed = []
            for seed in seeds:
                run = options.folder / f"{title}, {label}, {seed}"
                hvdtrain.train(config | {"output": run, "seed": seed})
                by_seed.append(records(run, "validation")[-1])
            means = {}
            for key in ("energy_rmse", "forces_rmse", "stress_rmse"):
                if by_seed[0].get(key) is not None:
                    means[key] = np.mean([record[key] for record in by_seed])
            yield from describe(f"{title}, {label}, mean over seeds", means | {"frames": by_seed[0]["frames"]})
