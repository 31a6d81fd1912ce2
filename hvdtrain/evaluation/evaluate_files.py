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
from hvdtrain.data.heads import as_in_model, chosen_head, usual_head, usual_spelling
from hvdtrain.data.inherited_settings import inheritable
from hvdtrain.data.reading.sources import require_matching_patterns
from hvdtrain.data.requirements import (
    keys_present,
    require_frames,
    require_known_elements,
    require_known_heads,
    require_understood,
)
from hvdtrain.data.store.cache import DataCache
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.predicting import own_batches, predict
from hvdtrain.evaluation.predictions_file import as_extended_xyz, holds_predictions
from hvdtrain.kernels.choosing import summarise_ranks
from hvdtrain.models.saving import SavedModel
from hvdtrain.models.splitting import select_kernels_together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import atomic_writer
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import DEFAULT_HEAD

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


def settings_for(
    model: SavedModel, files: Sequence[str], overrides: Sequence[str], more_files: Sequence[str] = ()
) -> Config:
    """How `files`, and any `more_files`, are read: with the model's names for keys and heads, and with `overrides`."""
    given = load_config({"output": "unused", "data": {"train": "unused"}}, overrides).model_dump(exclude_unset=True)
    given["data"].pop("train")
    keys = [key.partition("=")[0] for key in overrides if key.partition("=")[0] not in ("data", "model", "training")]
    keys += [f"{section}.{key}" for section in ("data", "model", "training") for key in given.get(section, ())]
    for key in keys:
        if not f"{key}.".startswith(tuple(f"{known}." for known in _MAY_BE_SET)):
            raise InputError(f"--set {key} has no effect on a saved model. It can set {', '.join(_MAY_BE_SET)}.")
    entries = given["data"].get("per_file", {})
    require_matching_patterns(list(entries), [*files, *more_files])

    inherited = inheritable(model.reading)
    for pattern, entry in inherited.pop("per_file").items():  # after the user's, which therefore win
        entries[pattern] = entry | entries.get(pattern, {})
    content: dict[str, Any] = {
        "output": "unused",
        "dtype": model.recipe.dtype,
        "data": inherited | {"train": list(files)},
    }
    content = load_config(content, overrides).model_dump(exclude_unset=True)
    content["data"]["per_file"] = entries
    return load_config(content)


def evaluate(
    model: SavedModel, config: Config, ranks: Ranks, output: Path | None, head: str | None = None
) -> dict[str, Any]:
    """With `head`, all frames go through that one. Otherwise each goes through its own."""
    if head is not None:
        head = chosen_head(model.recipe.heads, head, "The model", "--head")
    frames, device = _frames(model, config, ranks, head), ranks.device
    _require_labels(frames, predicting=output is not None)
    if output is not None and ranks.is_writer:
        _require_free(output, frames.store.paths)
    recipe = replace(model.recipe, dtype=config.dtype)
    potential = replace(model, recipe=recipe).build().to(device)
    if potential.abilities.can_split:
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


def _require_labels(frames: FrameSet, predicting: bool) -> None:
    """Without labels the errors would mean nothing."""
    unlabelled = [path for path, in_file in frames.by_file() if not in_file.column("labelled").any()]
    if unlabelled and not predicting:
        notes = frames.store.notes[frames.store.paths.index(unlabelled[0])]
        problem = (
            f"No frame of {unlabelled[0]} has a label. {keys_present([notes])} Name the right ones, as "
            "in --set data.keys.energy=KEY, or ask for --predictions."
        )
        if not frames.column("labelled").any():
            raise InputError(problem)
        log.warning("%s", problem)
    if not len(frames):
        require_frames(frames.store, "the input")


def _require_free(output: Path, inputs: Sequence[Path]) -> None:
    """Only earlier predictions may be replaced: `--predictions test/*.xyz` makes a labelled file the output."""
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and (any(map(output.samefile, inputs)) or not holds_predictions(output)):
        raise InputError(f"The predictions would overwrite {output}. Choose another name.")


def _frames(model: SavedModel, config: Config, ranks: Ranks, head: str | None) -> FrameSet:
    data, heads = config.data, model.recipe.heads
    if chosen := data.model_dump(include={"keys", "units", "per_file"}, exclude_defaults=True):
        log.info("Reading with %s. Keys and heads are the model's unless --set changes them.", chosen)
    store = DataCache(data, model.recipe.cutoff, ranks).open(
        data.train, usual_spelling(usual_head(heads) or DEFAULT_HEAD)
    )
    if head is None:
        _require_one_default(heads)
        store.rename_heads(lambda name: as_in_model(name, heads))
    else:
        _give_one_head(store, head)
    cure = "Choose the head for all frames with --head."
    require_known_heads(store.frames(), heads, "the model", cure)
    require_understood([store], data, keys_must_exist=False)
    require_known_elements(store.frames(), model.recipe.elements)
    for warning in diagnosis.about_files([store]):
        log.warning("%s", warning)
    # Isolated atoms are predicted, to keep the frames' order, if the model has their element and head. They are not
    # scored.
    known = species_table(model.recipe.elements)[store.numbers[store.index["first_atom"]]] >= 0
    usable = store.usable()
    return usable[known[usable.rows] & (usable.head_index(heads) >= 0)]


def _require_one_default(heads: Sequence[str]) -> None:
    """An older model can have both `default` and `Default`, which frames no longer tell apart."""
    alike = [head for head in heads if usual_spelling(head) == DEFAULT_HEAD]
    if len(alike) > 1:
        raise InputError(f"The model has the heads {' and '.join(alike)}. Choose one with --head.")


def _give_one_head(store: Store, head: str) -> None:
    if others := [other for other in store.frames().by_head() if other not in (usual_spelling(head), DEFAULT_HEAD)]:
        log.warning("Frames of the head %s are evaluated with the head %s.", ", ".join(others[:10]), head)
    store.assign_heads([head] * len(store.paths))
