"""The frames that a fine-tuning run replays, so that the model keeps what it knew."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import replay
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.heads import REPLAY_HEAD
from hvdtrain.data.store.cache import DataCache
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.predicting import predict_together
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import TARGETS
from hvdtrain.training.fine_tuning.first_model import head_sources

log = logging.getLogger(__name__)


def chosen(config: Config, base: Recipe, dataset: Dataset, ranks: Ranks, heartbeat: Callable[[], None]) -> FrameSet:
    """The frames of replay.files that will be replayed."""
    pool = DataCache(config.data, config.model.cutoff, ranks, heartbeat).open(config.replay.files)
    source = head_sources(base, config, list(dataset.statistics.heads))[REPLAY_HEAD]
    pool.uses_states &= source in base.states  # a model that ignores them cannot label them
    states, wanted = base.states.get(source, []), dataset.statistics.elements
    return replay.choose(pool, base.elements, states, wanted, config.replay.frames, config.seed)


def labelled(frames: FrameSet, recipe: Recipe, model: Potential, config: Config, ranks: Ranks) -> dict[str, Any]:
    """The frames as arrays, with the model's predictions as their labels.

    This must come before the first step, while the head `replay` is still the starting model. The core was fitted to
    these frames too, so it is idle on them and the labels are the network's.
    """
    targets = []
    for target in TARGETS:
        is_trained = config.loss.weights[target.name] or config.second_loss.weights[target.name]
        if is_trained and (target.from_energy or target.name in recipe.outputs):
            targets.append(target)
    log.info("Labelling the frames to replay.")
    build = recipe.batch_builder(ranks, config.training.split_above)
    names = [target.name for target in targets]
    labels = predict_together(model, frames, names, build, ranks, config.training.max_edges)
    for target in targets:
        is_finite = np.isfinite(labels[target.name]).ravel()
        if not is_finite.all():
            row = frames.rows.repeat(frames.sizes(target))[is_finite.argmin()]
            raise InputError(
                f"{frames.store.locate(row)}: the model to continue from gives NaN or infinity as its "
                f"{target.name}. Remove the frame from replay.files."
            )
    return replay.as_arrays(frames, labels)
