"""A run's data: its splits, and the statistics that the model is built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import Config
from hvdtrain.data import reference_energies
from hvdtrain.data.cache import DataCache
from hvdtrain.data.requirements import require_known_elements, require_labels, require_named_keys
from hvdtrain.data.store import FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks, on_writer

FITTED = "a least-squares fit"


@dataclass(frozen=True)
class Statistics:
    elements: list[str]
    reference_energies: list[float]
    reference_sources: list[str]
    undetermined: list[str]  # elements whose fitted energy the data leave open
    residual_mean: float  # eV/atom, after the reference energies
    residual_rms: float
    scale: float  # of the network's output
    average_neighbours: float


@dataclass(frozen=True)
class Dataset:
    train: FrameSet
    validation: FrameSet
    test: FrameSet
    statistics: Statistics

    @property
    def splits(self) -> dict[str, FrameSet]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def stores(self) -> list[Store]:
        return list({id(split.store): split.store for split in self.splits.values()}.values())


def load_dataset(
    config: Config, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None, more_elements: Sequence[str] = ()
) -> Dataset:
    """`more_elements` are those that the model knows already."""
    data = config.data
    cache = DataCache(data, config.model.cutoff, ranks, heartbeat)
    train = cache.open(data.train).frames()
    if not len(train):
        if not len(train.store.usable()):
            raise InputError(
                f"No SCF cycle converged in {train.store.paths[0]} or any other file of data.train. Repeat those "
                "calculations, or set data.keep_unconverged: true."
            )
        raise InputError("data.train holds only isolated atoms. Add the frames to train on.")
    if isinstance(data.validation, list):
        validation = cache.open(data.validation).frames()
    else:
        train, validation = split_off(train, data.validation, config.seed)
    test = cache.open(data.test).frames() if data.test else train[:0]

    given, source = data.reference_energies, "the config"
    if given is None:
        isolated = (usable := train.store.usable())[usable.column("isolated")]
        given, source = reference_energies.from_isolated_atoms(isolated), "isolated atoms in data.train"
    elif given == "fit":
        given = {}
    elif isinstance(given, str):
        store, source = cache.open([given]), given
        given = reference_energies.from_isolated_atoms(store.usable())

    def examine() -> dict:
        require_named_keys([train.store, validation.store, test.store], data)
        require_labels(train, validation, config.loss, "loss")
        require_labels(train, validation, config.second_loss, "second_stage")
        statistics = _statistics(train, given, source)
        for held_out in (validation, test):
            require_known_elements(held_out, list(dict.fromkeys([*statistics.elements, *more_elements])))
        return asdict(statistics)

    # One process computes these, so that nodes with different CPUs cannot round them differently.
    return Dataset(train, validation, test, Statistics(**on_writer(ranks, examine)))


def split_off(frames: FrameSet, fraction: float, seed: int) -> tuple[FrameSet, FrameSet]:
    """Training and validation frames. Training keeps at least one frame of every element and label."""
    if not fraction:
        return frames, frames[:0]
    wanted = max(1, round(fraction * len(frames)))
    shuffled = frames[np.random.RandomState(seed).permutation(len(frames))]
    # Validation takes from the end, so it seldom has to step around the first frame of an element.
    needed = list(shuffled.first_frames_by_element().values())
    needed += [shuffled.rows[has.argmax()] for has in shuffled.column("labelled").T if has.any()]
    spare = shuffled.rows[~np.isin(shuffled.rows, needed)]
    held_out = np.zeros(len(frames.store.index), dtype=bool)
    held_out[spare[-wanted:]] = True
    return frames[~held_out[frames.rows]], frames[held_out[frames.rows]]


def _statistics(train: FrameSet, known: dict[str, float], source: str) -> Statistics:
    elements = [chemical_symbols[number] for number in train.first_frames_by_element()]
    energies, undetermined = reference_energies.fit_the_rest(train, elements, known)
    residuals = reference_energies.residuals(train, elements, energies)[1]
    mean, spread = (float(residuals.mean()), float(residuals.std())) if len(residuals) else (0.0, 0.0)
    return Statistics(
        elements=elements,
        reference_energies=energies.tolist(),
        reference_sources=[source if symbol in known else FITTED for symbol in elements],
        undetermined=undetermined,
        residual_mean=mean,
        residual_rms=math.hypot(mean, spread),
        scale=next((scale for scale in (train.force_rms() or 0.0, spread) if scale > 1e-6), 1.0),
        average_neighbours=max(1.0, float(train.column("edges").sum() / train.column("atoms").sum())),
    )
