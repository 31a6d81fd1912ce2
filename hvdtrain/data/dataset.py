"""A run's data: its splits, and the statistics that the model is built from."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from hvdtrain.config.schema import Config
from hvdtrain.data.cache import DataCache
from hvdtrain.data.heads import require_known_heads, usual_head
from hvdtrain.data.reference_energies import given_by_head
from hvdtrain.data.requirements import require_config_types, require_known_elements, require_labels, require_named_keys
from hvdtrain.data.statistics import HeadStatistics, Statistics, statistics_of
from hvdtrain.data.store import FrameSet, Store
from hvdtrain.data.validation_split import split_off
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.targets import DEFAULT_HEAD

_MOST_HEADS = 100


@dataclass(frozen=True)
class Dataset:
    train: FrameSet
    validation: FrameSet
    test: FrameSet
    statistics: Statistics
    replay: FrameSet | None = None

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
    if len(heads := list(train.by_head())) > _MOST_HEADS:
        raise InputError(
            f"The frames of data.train name {len(heads):,} heads, and a model may have {_MOST_HEADS}. If their `head` "
            "key means something else, set data.use_head_key: false."
        )
    usual = usual_head(heads) or DEFAULT_HEAD
    if isinstance(data.validation, list):
        validation = cache.open(data.validation, usual).frames()
    else:
        train, validation = split_off(train, data.validation, data.split_seed, config.seed)
    test = cache.open(data.test, usual).frames() if data.test else train[:0]
    given = given_by_head(data.reference_energies, train.store, heads, lambda path: cache.open([path]))

    def examine() -> dict:
        require_named_keys([train.store, validation.store, test.store], data)
        require_config_types([train.store, validation.store], data)
        require_labels(train, validation, config.loss, "loss")
        require_labels(train, validation, config.second_loss, "second_stage")
        statistics = statistics_of(train, given)
        for held_out in (validation, test):
            require_known_elements(held_out, list(dict.fromkeys([*statistics.elements, *more_elements])))
            cure = "Give its file one of those in data.per_file, or train on frames of its head too."
            require_known_heads(held_out, heads, "data.train", cure)
        return asdict(statistics)

    # One process computes these, so that nodes with different CPUs cannot round them differently.
    found = on_writer(ranks, examine)
    found["heads"] = {head: HeadStatistics(**own) for head, own in found["heads"].items()}
    return Dataset(train, validation, test, Statistics(**found))
