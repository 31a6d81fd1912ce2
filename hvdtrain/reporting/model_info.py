"""The output of `hvdtrain info`."""

from collections.abc import Iterator
from typing import Any

from hvdtrain.data.heads import usual_head
from hvdtrain.data.states import describe_all
from hvdtrain.models.caveats import caveat_text
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting.console import error_lines
from hvdtrain.runtime.text import counted

_MOST_FILES_NAMED = 10
_FILES = {"training_files": "Training", "validation_files": "Validation", "replay_files": "Replay"}


def model_info(model: SavedModel) -> dict[str, Any]:
    """Return what a model is and where it came from, as JSON."""
    recipe = model.recipe
    if recipe.architecture.runs_users_code:  # only its code could tell the parameters from other tensors
        parameters = sum(tensor.numel() for name, tensor in model.weights.items() if name.startswith("network."))
    else:
        parameters = sum(parameter.numel() for parameter in recipe.build(for_loading=True).parameters())
    return {
        "name": recipe.name,
        "parameters": parameters,
        "dtype": recipe.dtype,
        "cutoff": recipe.cutoff,
        "elements": recipe.elements,
        "heads": recipe.heads,
        "default_head": usual_head(recipe.heads),
        "states": recipe.states,
        "settings": recipe.settings,
        "caveats": explained_caveats(recipe),
        "origin": model.origin,
    }


def explained_caveats(recipe: Recipe) -> list[dict[str, Any]]:
    """The model's caveats, each with its `text`."""
    return [{**caveat, "text": caveat_text(caveat, name_head=len(recipe.heads) > 1)} for caveat in recipe.caveats]


def info_as_text(info: dict[str, Any]) -> str:
    """Return what `model_info` has found as lines of text."""
    heads = list(info["heads"])
    if len(heads) > 1 and info["default_head"] in heads:
        heads[heads.index(info["default_head"])] += " (unless another is chosen)"
    lines = [
        f"Model: {info['name']} with {info['parameters']:,} parameters in {info['dtype']}, cutoff {info['cutoff']:g} Å",
        f"Elements ({len(info['elements'])}): {' '.join(info['elements'])}",
        f"Heads: {', '.join(heads)}",
    ]
    for head, states in info["states"].items():
        prefix = f"States of {head}" if len(heads) > 1 else "States"
        lines.append(f"{prefix}: {describe_all(states)}")
    lines += [f"Caveat: {caveat['text']}" for caveat in info["caveats"]]
    return "\n".join([*lines, *_origin(info["origin"])])


def _origin(origin: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that say where a model came from."""
    if "source" in origin:
        source = origin["source"]
        if origin.get("source_version"):
            source += f" {origin['source_version']}"
        yield f"Imported from {source}: {origin['file']}, sha256 {origin['sha256']}"
    elif "hvdtrain" not in origin:
        yield "Its origin was not recorded."
    else:
        yield f"Trained with hvdtrain {origin['hvdtrain']}"
        yield from (f"  {line}" for line in _training(origin))


def _training(origin: dict[str, Any]) -> Iterator[str]:
    """Yield the lines on a trained model's files, its errors and the model that it started from."""
    for key, title in _FILES.items():
        for file in origin[key][:_MOST_FILES_NAMED]:
            hash_name = "sha256" if "sha256" in file else "sha256_of_blocks"
            yield f"{title}: {counted(file['frames'], 'frame')} of {file['file']}, {hash_name} {file[hash_name]}"
        if len(origin[key]) > _MOST_FILES_NAMED:
            yield f"{title}: {counted(len(origin[key]) - _MOST_FILES_NAMED, 'more file')}, which --json lists"
    errors = origin["validation"]
    if errors:
        yield from f"Validation RMSE after epoch {errors['epoch']}: {error_lines(errors)}".split("\n")
    earlier = origin["started_from"]
    if earlier:
        yield f"Started from {earlier['file'] or 'a saved model'}"
        yield from (f"  {line}" for line in _origin(earlier["origin"]))
