"""A run's data: its splits, and the statistics that the model is built from."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config, DataConfig
from hvdtrain.data.heads import usual_head
from hvdtrain.data.reading.sources import require_matching_patterns
from hvdtrain.data.reference_energies import given_by_head
from hvdtrain.data.requirements import (
    require_frames,
    require_known_elements,
    require_known_heads,
    require_known_labels,
    require_understood,
)
from hvdtrain.data.seen_frames import SeenFrames
from hvdtrain.data.states import require_known_states, require_usable_states
from hvdtrain.data.statistics import Statistics, statistics_of
from hvdtrain.data.store.cache import DataCache
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.data.training_requirements import require_config_types, require_labels, require_plausible_energies
from hvdtrain.data.validation_split import held_out, held_out_by_old_rules
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.targets import DEFAULT_HEAD

_MOST_HEADS = 100


@dataclass(frozen=True)
class Dataset:
    """The frames of a run, by split, and the statistics of its training frames."""

    train: FrameSet
    validation: FrameSet
    test: FrameSet
    statistics: Statistics
    replay: FrameSet | None = None
    taken_out: dict[str, int] = field(default_factory=dict)  # by split, how many frames it lost to another
    seen_before: SeenFrames = field(default_factory=SeenFrames)  # by the model that the run started from
    # The identities of the frames of data.train that were test frames when the run began.
    kept_for_test: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def splits(self) -> dict[str, FrameSet]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def stores(self) -> list[Store]:
        """The splits' stores, each once."""
        return list(dict.fromkeys(split.store for split in self.splits.values()))

    def noted(self, topic: str) -> Counter[str]:
        """Return what the readers have noted on a topic in all files of the splits, with how often."""
        counts: Counter[str] = Counter()
        for store in self.stores:
            counts.update(store.noted(topic))
        return counts


def _all_files(config: Config) -> list[str]:
    """Every path, glob and folder that the run reads frames from."""
    data = config.data
    files = [*data.train, *data.test, *config.replay.files]
    if isinstance(data.validation, list):
        files += data.validation
    if isinstance(data.reference_energies, str) and data.reference_energies != "fit":
        files.append(data.reference_energies)
    return files


def load_dataset(
    config: Config,
    ranks: Ranks,
    heartbeat: Callable[[], None] = lambda: None,
    more_elements: Sequence[str] = (),
    seen_before: SeenFrames | None = None,
    kept_for_test: np.ndarray | None = None,
) -> Dataset:
    """Read, split and check a run's frames. Every rank must call this.

    `more_elements` and `seen_before` are what the model to start from knows already. A resumed run gives the
    `kept_for_test` that it began with, since its data.test may have changed and its training frames must not.
    """
    seen_before = seen_before or SeenFrames()
    data = config.data
    cache = DataCache(data, config.model.cutoff, ranks, heartbeat)
    train, validation, test = _open_splits(cache, data)
    if kept_for_test is None:
        kept_for_test = train[train.is_among(test)].identities()
    sizes = {"train": len(train), "validation": len(validation), "test": len(test)}
    if not data.old_rules:
        train, validation = _without_shared_frames(train, validation, kept_for_test)
        test = test[~test.is_among(train)]  # only frames that were added after the run began
    left = {"train": len(train), "validation": len(validation), "test": len(test)}
    taken_out = {split: sizes[split] - left[split] for split in sizes}
    frames_by_head = train.by_head()
    heads = list(frames_by_head)
    for frames in frames_by_head.values():
        require_usable_states(frames)
    if isinstance(data.validation, float) and data.validation:
        is_held_out = _validation_mask(train, data.validation, config, seen_before, ranks)
        train, validation = train[~is_held_out], train[is_held_out]

    def open_references(path: str) -> Store:
        store = cache.open([path])
        require_known_labels(store, data)
        return store

    references = given_by_head(data.reference_energies, train.store, heads, open_references)

    def examine() -> dict[str, Any]:
        _require_usable(train, validation, test, config)
        statistics = statistics_of(train, references)
        require_plausible_energies(train, statistics, data)
        elements = list(dict.fromkeys([*statistics.elements, *more_elements]))
        for split in (validation, test):
            require_known_elements(split, elements)
            cure = "Give its file one of those in data.per_file, or train on frames of its head too."
            require_known_heads(split, heads, "data.train", cure)
            require_known_states(split, statistics.states)
        return asdict(statistics)

    # One process computes these, so that nodes with different CPUs cannot round them differently.
    statistics = Statistics.from_dict(on_writer(ranks, examine))
    return Dataset(train, validation, test, statistics, None, taken_out, seen_before, kept_for_test)


def _open_splits(cache: DataCache, data: DataConfig) -> tuple[FrameSet, FrameSet, FrameSet]:
    """Return the frames of the training, validation and test files. A split without files of its own is empty."""
    train = cache.open(data.train).frames()
    require_frames(train.store, "data.train")
    heads = list(train.by_head())
    if len(heads) > _MOST_HEADS:
        raise InputError(
            f"The frames of data.train name {len(heads):,} heads, and a model may have {_MOST_HEADS}. If their `head` "
            "key means something else, set data.use_head_key: false."
        )
    head = usual_head(heads) or DEFAULT_HEAD
    test = cache.open(data.test, head).frames() if data.test else train[:0]
    validation = cache.open(data.validation, head).frames() if isinstance(data.validation, list) else train[:0]
    return train, validation, test


def _require_usable(train: FrameSet, validation: FrameSet, test: FrameSet, config: Config) -> None:
    """Refuse files that may have been misread, and a config that names what the files do not have."""
    data = config.data
    if not data.old_rules:
        require_matching_patterns(list(data.per_file), _all_files(config))
    require_understood([train.store, validation.store, test.store], data)
    require_config_types([train.store, validation.store], data)
    require_labels(train, validation, config.loss, "loss")
    require_labels(train, validation, config.second_loss, "second_stage")


def _without_shared_frames(
    train: FrameSet, validation: FrameSet, kept_for_test: np.ndarray
) -> tuple[FrameSet, FrameSet]:
    """Return training frames without the test frames, and validation frames that are none of them."""
    train = _without(train, kept_for_test, "test")
    unshared = validation[~validation.is_among(train)]
    if len(validation) and not len(unshared):  # its files are a part of data.train that is to be held out
        return _without(train, validation.identities(), "validation"), validation
    return train, unshared


def _without(train: FrameSet, identities: np.ndarray, split: str) -> FrameSet:
    """Return the training frames but those with these identities, which another split holds."""
    kept = train[~np.isin(train.identities(), identities)]
    if not len(kept):
        raise InputError(
            f"Every frame of data.train is also in data.{split}, first {train.store.locate(train.rows[0])}, so none "
            f"is left to train on. Give data.{split} other frames, or leave it out. `hvdtrain evaluate` shows a "
            "model's errors on its training frames."
        )
    return kept


def _validation_mask(frames: FrameSet, fraction: float, config: Config, seen: SeenFrames, ranks: Ranks) -> np.ndarray:
    """Return for each frame whether it is held out for validation."""
    seed = config.data.split_seed
    if config.data.old_rules:
        return held_out_by_old_rules(frames, fraction, seed, config.seed)
    if seed is None:
        raise InputError("data.split_seed is null, which only a run of hvdtrain 0.1 can resume with. Remove that key.")
    # One process decides, since another CPU may round a distance to the other side of a limit.
    is_held_out = np.zeros(0, bool)
    if ranks.is_writer:
        is_held_out = held_out(frames, fraction, seed, trained_on=seen.among(frames, fraction, seed))
    return ranks.broadcast(is_held_out)
