"""`hvdtrain evaluate`: a saved model on labelled files, with any number of ranks."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.loading import load_config
from hvdtrain.config.schema import Config
from hvdtrain.data import findings, plan
from hvdtrain.data.batches import species_table
from hvdtrain.data.cache import DataCache
from hvdtrain.data.requirements import require_known_elements, require_named_keys
from hvdtrain.data.store import FrameSet
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.predicting import edges_per_batch, predict
from hvdtrain.evaluation.predictions_file import as_extended_xyz, holds_predictions
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import atomic_writer
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks

log = logging.getLogger(__name__)

_EDGES_PER_ROUND = 4_000_000  # bounds the text that is gathered at once


def settings_for(model: SavedModel, files: Sequence[str], overrides: Sequence[str]) -> Config:
    """Files are read with the keys and units of the model's training data, unless `overrides` say otherwise."""
    return load_config({"output": "unused", "data": model.reading | {"train": list(files)}}, overrides)


def evaluate(model: SavedModel, config: Config, ranks: Ranks, output: Path | None) -> dict[str, Any]:
    frames, device = _frames(model, config, ranks), ranks.device
    if output is not None and ranks.is_writer:
        _require_free(output, frames.store.paths)
    recipe, potential = model.recipe, model.build().to(device)
    select_kernels(potential, config.model.kernels)
    build, metrics = recipe.batch_builder(device), Metrics(recipe.elements, store=frames.store)

    with ExitStack() as stack:
        progress = stack.enter_context(Progress("Evaluating", len(frames), ranks.size))
        file = stack.enter_context(atomic_writer(output)) if output is not None and ranks.is_writer else None
        for part in plan.micro_batches(frames, _EDGES_PER_ROUND):
            # Whole batches are shared, so that a frame has the same company, and rounding, on any number of ranks.
            batches = list(plan.micro_batches(part, edges_per_batch(device, config.training.max_edges)))
            own = [batches[place] for place in ranks.share(np.array([plan.costs(b).sum() for b in batches]))]
            texts: list[tuple[int, str]] = []
            for batch, prediction in predict(potential, own, build, everything=output is not None):
                metrics.add(prediction_errors(prediction, batch).cpu().numpy(), batch)
                texts += as_extended_xyz(batch.frames, prediction) if output is not None else ()
            gathered = ranks.gather(texts)
            if file is not None:
                file.writelines(text.encode() for _, text in sorted(item for items in gathered for item in items))
            progress.advance(len(part))
    return metrics.breakdown(ranks)


def _require_free(output: Path, inputs: Sequence[Path]) -> None:
    """Only earlier predictions may be replaced: `--predictions test/*.xyz` makes a labelled file the output."""
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and (any(map(output.samefile, inputs)) or not holds_predictions(output)):
        raise InputError(f"The predictions would overwrite {output}. Choose another name.")


def _frames(model: SavedModel, config: Config, ranks: Ranks) -> FrameSet:
    data = config.data
    if chosen := data.model_dump(include={"keys", "units", "per_file"}, exclude_defaults=True):
        log.info("Reading with %s. The model's own settings apply unless --set changes them.", chosen)
    store = DataCache(data, model.recipe.cutoff, ranks).open(data.train)
    require_named_keys([store], data, must_exist=False)
    require_known_elements(store.frames(), model.recipe.elements)
    for warning in findings.about_files([store]):
        log.warning("%s", warning)
    # Isolated atoms are predicted, to keep the frames' order, if the model has their element. They are not scored.
    known = species_table(model.recipe.elements)[store.numbers[store.index["first_atom"]]] >= 0
    usable = store.usable()
    return usable[known[usable.rows]]
