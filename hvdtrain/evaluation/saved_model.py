"""`hvdtrain evaluate`: a saved model on labelled files, with any number of ranks."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import load_config, with_defaults
from hvdtrain.config.schema import Config
from hvdtrain.data import diagnosis, plan
from hvdtrain.data.batches import species_table
from hvdtrain.data.cache import DataCache
from hvdtrain.data.heads import chosen_head, require_known_heads, usual_head
from hvdtrain.data.requirements import keys_present, require_known_elements, require_named_keys
from hvdtrain.data.sources import settings_for as reading_of
from hvdtrain.data.store import FrameSet, Store
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.predicting import own_batches, predict
from hvdtrain.evaluation.predictions_file import as_extended_xyz, holds_predictions
from hvdtrain.kernels.selection import summarise_ranks
from hvdtrain.models.saving import SavedModel
from hvdtrain.models.splitting import can_split, select_kernels_together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import atomic_writer
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import DEFAULT_HEAD, TARGETS

log = logging.getLogger(__name__)

_EDGES_PER_ROUND = 4_000_000  # bounds the text that is gathered at once
_SPLIT_ABOVE = 100_000  # edges; the exchanges then cost little beside the model
_MAY_BE_SET = (
    *(
        f"data.{key}"
        for key in ("keys", "units", "type_map", "per_file", "keep_unconverged", "skip_unreadable", "cache")
    ),
    *("data.use_head_key", "dtype", "device", "model.kernels", "training.max_edges", "training.split_above", "cluster"),
)


def settings_for(model: SavedModel, files: Sequence[str], overrides: Sequence[str]) -> Config:
    """Files are read with the keys and units of the model's training data, unless `overrides` say otherwise."""
    content = {"output": "unused", "dtype": model.recipe.dtype, "data": model.reading | {"train": list(files)}}
    config = load_config(content, overrides)
    given = load_config({"output": "unused", "data": {"train": "unused"}}, overrides).model_dump(exclude_unset=True)
    given["data"].pop("train")
    keys = [key.partition("=")[0] for key in overrides if key.partition("=")[0] not in ("data", "model", "training")]
    keys += [f"{section}.{key}" for section in ("data", "model", "training") for key in given.get(section, ())]
    for key in keys:
        if not f"{key}.".startswith(tuple(f"{known}." for known in _MAY_BE_SET)):
            raise InputError(f"--set {key} has no effect on a saved model. It can set {', '.join(_MAY_BE_SET)}.")
    return config


def evaluate(
    model: SavedModel, config: Config, ranks: Ranks, output: Path | None, head: str | None = None
) -> dict[str, Any]:
    """With `head`, all frames go through that one. Otherwise each goes through its own."""
    if head is not None:
        chosen_head(model.recipe.heads, head, "The model", "--head")
    frames, device = _frames(model, config, ranks, head), ranks.device
    _require_labels(frames, config, predicting=output is not None)
    if output is not None and ranks.is_writer:
        _require_free(output, frames.store.paths)
    recipe = replace(model.recipe, dtype=config.dtype)
    potential = replace(model, recipe=recipe).build().to(device)
    if can_split(potential):
        config = with_defaults(config, {"training.split_above": _SPLIT_ABOVE})
    summarise_ranks(select_kernels_together(potential, config, ranks))
    build, metrics = recipe.batch_builder(ranks, config.training.split_above), Metrics(recipe, store=frames.store)

    with ExitStack() as stack:
        progress = stack.enter_context(Progress("Evaluating", len(frames), ranks.size))
        file = stack.enter_context(atomic_writer(output)) if output is not None and ranks.is_writer else None
        for part in plan.micro_batches(frames, _EDGES_PER_ROUND):
            own = own_batches(part, build, ranks, config.training.max_edges)
            texts: list[tuple[int, str]] = []
            for batch, prediction in predict(potential, own, build, everything=output is not None):
                metrics.add(prediction_errors(prediction, batch).cpu().numpy(), batch)
                texts += as_extended_xyz(batch.frames, prediction) if output is not None else ()
            gathered = ranks.gather(texts)
            if file is not None:
                file.writelines(text.encode() for _, text in sorted(item for items in gathered for item in items))
            progress.advance(len(part))
    return metrics.breakdown(ranks)


def _require_labels(frames: FrameSet, config: Config, predicting: bool) -> None:
    """Without labels, or with a model's own predictions for labels, the errors would mean nothing."""
    store, unlabelled = frames.store, []
    notes = dict(zip(store.paths, store.notes, strict=True))
    for path, own in frames.by_file():
        keys = reading_of(path, config.data).keys
        guessed = [t.name for t in TARGETS if t.name in notes[path][t.name] and getattr(keys, t.name) is None]
        if guessed and "predicted_for" in notes[path]["present"]:
            chosen = ", ".join(
                f"{t.name}: label_{t.name}" for t in TARGETS if f"label_{t.name}" in notes[path]["present"]
            )
            raise InputError(
                f"{path} holds a model's predictions as {', '.join(guessed)}, and not labels. Evaluate the files that "
                "it was made from, or name every key that you mean, as in "
                f"--set 'data.keys={{{chosen or 'energy: energy, forces: forces'}}}'."
            )
        unlabelled += [] if own.column("labelled").any() else [path]
    if unlabelled and not predicting:
        problem = (
            f"No frame of {unlabelled[0]} has a label. {keys_present([notes[unlabelled[0]]])} Name the right ones, as "
            "in --set data.keys.energy=KEY, or ask for --predictions."
        )
        if not frames.column("labelled").any():
            raise InputError(problem)
        log.warning("%s", problem)
    if not len(frames):
        raise InputError(f"{store.paths[0]} has no frame to evaluate, only unconverged ones or isolated atoms.")


def _require_free(output: Path, inputs: Sequence[Path]) -> None:
    """Only earlier predictions may be replaced: `--predictions test/*.xyz` makes a labelled file the output."""
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and (any(map(output.samefile, inputs)) or not holds_predictions(output)):
        raise InputError(f"The predictions would overwrite {output}. Choose another name.")


def _frames(model: SavedModel, config: Config, ranks: Ranks, head: str | None) -> FrameSet:
    data, heads = config.data, model.recipe.heads
    if chosen := data.model_dump(include={"keys", "units", "per_file"}, exclude_defaults=True):
        log.info("Reading with %s. The model's own settings apply unless --set changes them.", chosen)
    store = DataCache(data, model.recipe.cutoff, ranks).open(data.train, usual_head(heads) or DEFAULT_HEAD)
    if head := head or (heads[0] if len(heads) == 1 else None):
        _give_one_head(store, head)
    cure = "Choose the head for all frames with --head."
    require_known_heads(store.frames(), heads, "the model", cure)
    require_named_keys([store], data, must_exist=False)
    require_known_elements(store.frames(), model.recipe.elements)
    for warning in diagnosis.about_files([store]):
        log.warning("%s", warning)
    # Isolated atoms are predicted, to keep the frames' order, if the model has their element and head. They are not
    # scored.
    known = species_table(model.recipe.elements)[store.numbers[store.index["first_atom"]]] >= 0
    usable = store.usable()
    return usable[known[usable.rows] & (usable.head_index(heads) >= 0)]


def _give_one_head(store: Store, head: str) -> None:
    if others := [other for other in store.frames().by_head() if other not in (head, DEFAULT_HEAD)]:
        log.warning("Frames of the head %s are evaluated with the head %s.", ", ".join(others[:10]), head)
    store.assign_heads([head] * len(store.paths))
