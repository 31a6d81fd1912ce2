"""`hvdtrain evaluate`: a saved model on labelled files, with any number of ranks."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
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
from hvdtrain.data.states import places_in, require_known_states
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
    "data.keys",
    "data.units",
    "data.type_map",
    "data.per_file",
    "data.keep_unconverged",
    "data.skip_unreadable",
    "data.cache",
    "data.use_head_key",
    "data.use_charge_and_spin",
    "dtype",
    "device",
    "model.kernels",
    "training.max_edges",
    "training.split_above",
    "cluster",
)
_SECTIONS = ("data", "model", "training")  # of which only some keys may be set


def settings_for(
    model: SavedModel, files: Sequence[str], overrides: Sequence[str], more_files: Sequence[str] = ()
) -> Config:
    """Return the config with which `files` and any `more_files` are read.

    It has the model's names for keys and heads, and then the user's `overrides`.
    """
    overridden = load_config({"output": "unused", "data": {"train": "unused"}}, overrides).model_dump(
        exclude_unset=True
    )
    overridden["data"].pop("train")
    _refuse_idle_overrides(overrides, overridden)
    entries = overridden["data"].get("per_file", {})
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


def _refuse_idle_overrides(overrides: Sequence[str], overridden: dict[str, Any]) -> None:
    """Refuse an override that would change nothing. `overridden` has the keys that they set, by section."""
    keys = [override.partition("=")[0] for override in overrides]
    keys = [key for key in keys if key not in _SECTIONS]
    for section in _SECTIONS:  # a whole section can be set at once, as in model={kernels: torch}
        keys += [f"{section}.{key}" for key in overridden.get(section, ())]
    allowed_prefixes = tuple(f"{key}." for key in _MAY_BE_SET)
    for key in keys:
        if not f"{key}.".startswith(allowed_prefixes):
            raise InputError(f"--set {key} has no effect on a saved model. It can set {', '.join(_MAY_BE_SET)}.")


def evaluate(
    model: SavedModel, config: Config, ranks: Ranks, output: Path | None, head: str | None = None
) -> dict[str, Any]:
    """Return the model's errors on the config's files, and write its predictions to `output` if that is given.

    With `head`, all frames go through that one. Otherwise each goes through its own. All ranks must call this together.
    """
    if head is not None:
        head = chosen_head(model.recipe.heads, head, "The model", "--head")
    frames = frames_to_predict(model, config, ranks, head)
    _require_labels(frames, predicting=output is not None)
    if output is not None and ranks.is_writer:
        _require_free(output, frames.store.paths)
    recipe = replace(model.recipe, dtype=config.dtype)
    potential = replace(model, recipe=recipe).build().to(ranks.device)
    if potential.abilities.can_split:
        config = with_defaults(config, {"training.split_above": _SPLIT_ABOVE})
    summarise_ranks(select_kernels_together(potential, config, ranks))
    build = recipe.batch_builder(ranks, config.training.split_above)
    metrics = Metrics(recipe, store=frames.store)

    with ExitStack() as stack:
        progress = stack.enter_context(Progress("Evaluating", len(frames), ranks.size))
        file = None
        if output is not None and ranks.is_writer:
            file = stack.enter_context(atomic_writer(output))
        for part in plan.micro_batches(frames, _EDGES_PER_ROUND):
            batches = own_batches(part, build, ranks, config.training.max_edges)
            texts: list[tuple[int, str]] = []
            for batch, prediction in predict(potential, batches, build, everything=output is not None):
                metrics.add(prediction_errors(prediction, batch).cpu().numpy(), batch)
                if output is not None:
                    texts += as_extended_xyz(batch.frames, prediction)
            gathered = ranks.gather(texts)
            if file is not None:
                file.writelines(text.encode() for _, text in sorted(chain.from_iterable(gathered)))
            progress.advance(len(part))
    return metrics.breakdown(ranks)


def _require_labels(frames: FrameSet, predicting: bool) -> None:
    """Refuse files that have no labels at all, unless predictions are asked for, and warn if only some have none."""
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
    """Refuse an output that cannot be written or would replace anything but earlier predictions.

    A slip such as `--predictions test/*.xyz` makes a labelled file the output.
    """
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and (any(map(output.samefile, inputs)) or not holds_predictions(output)):
        raise InputError(f"The predictions would overwrite {output}. Choose another name.")


def frames_to_predict(model: SavedModel, config: Config, ranks: Ranks, head: str | None) -> FrameSet:
    """Return the frames to predict, with their heads named as in the model, after checking that it can take them."""
    data = config.data
    heads = model.recipe.heads
    default_head = usual_spelling(usual_head(heads) or DEFAULT_HEAD)
    store = DataCache(data, model.recipe.cutoff, ranks).open(data.train, default_head)
    if head is None:
        _require_one_default(heads)
        store.rename_heads(lambda name: as_in_model(name, heads))
    else:
        _give_one_head(store, head)
    cure = "Choose the head for all frames with --head."
    require_known_heads(store.frames(), heads, "the model", cure)
    require_understood([store], data, keys_must_exist=False)
    require_known_elements(store.frames(), model.recipe.elements)
    require_known_states(store.frames(), model.recipe.states)
    for warning in diagnosis.about_files([store], data):
        log.warning("%s", warning)
    # Isolated atoms are predicted, to keep the frames' order, if the model has their element, head and state. They
    # are not scored.
    has_known_element = species_table(model.recipe.elements)[store.numbers[store.index["first_atom"]]] >= 0
    usable = store.usable()
    head_places = usable.head_index(heads)
    is_known = has_known_element[usable.rows] & (head_places >= 0)
    for name, states in model.recipe.states.items():
        is_known &= (head_places != heads.index(name)) | (places_in(states, usable) >= 0)
    return usable[is_known]


def _require_one_default(heads: Sequence[str]) -> None:
    """Refuse an older model with both the heads `default` and `Default`, which frames no longer tell apart."""
    alike = [head for head in heads if usual_spelling(head) == DEFAULT_HEAD]
    if len(alike) > 1:
        raise InputError(f"The model has the heads {' and '.join(alike)}. Choose one with --head.")


def _give_one_head(store: Store, head: str) -> None:
    """Assign all frames to one head, with a warning if some name another."""
    others = [other for other in store.frames().by_head() if other not in (usual_spelling(head), DEFAULT_HEAD)]
    if others:
        log.warning("Frames of the head %s are evaluated with the head %s.", ", ".join(others[:10]), head)
    store.assign_heads([head] * len(store.paths))
