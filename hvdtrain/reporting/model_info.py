"""The output of `hvdtrain info`."""

from collections.abc import Iterator
from typing import Any

from hvdtrain.data.heads import usual_head
from hvdtrain.models.caveats import caveat_text
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting.console import error_lines
from hvdtrain.runtime.text import counted

_MOST_FILES_NAMED = 10
_FILES = {"training_files": "Training", "validation_files": "Validation", "replay_files": "Replay"}


def model_info(model: SavedModel) -> dict[str, Any]:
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
        "settings": recipe.settings,
        "caveats": explained_caveats(recipe),
        "origin": model.origin,
    }


def explained_caveats(recipe: Recipe) -> list[dict[str, Any]]:
    """The model's caveats, each with its `text`."""
    return [{**caveat, "text": caveat_text(caveat, name_head=len(recipe.heads) > 1)} for caveat in recipe.caveats]


def info_as_text(info: dict[str, Any]) -> str:
    several = len(info["heads"]) > 1
    heads = [f"{h} (unless another is chosen)" if several and h == info["default_head"] else h for h in info["heads"]]
    lines = [
        f"Model: {info['name']} with {info['parameters']:,} parameters in {info['dtype']}, cutoff {info['cutoff']:g} Å",
        f"Elements ({len(info['elements'])}): {' '.join(info['elements'])}",
        f"Heads: {', '.join(heads)}",
    ]
    lines += [f"Caveat: {caveat['text']}" for caveat in info["caveats"]]
    return "\n".join([*lines, *_origin(info["origin"])])


def _origin(origin: dict[str, Any]) -> Iterator[str]:
    if "source" in origin:
        yield f"Imported from {origin['source']}: {origin['file']}, sha256 {origin['sha256']}"
    elif "hvdtrain" not in origin:
        yield "Its origin was not recorded."
    else:
        yield f"Trained with hvdtrain {origin['hvdtrain']}"
        yield from (f"  {line}" for line in _training(origin))


def _training(origin: dict[str, Any]) -> Iterator[str]:
    for key, title in _FILES.items():
        for file in origin[key][:_MOST_FILES_NAMED]:
            kind = "sha256" if "sha256" in file else "sha256_of_blocks"
            yield f"{title}: {counted(file['frames'], 'frame')} of {file['file']}, {kind} {file[kind]}"
        if len(origin[key]) > _MOST_FILES_NAMED:
            yield f"{title}: {counted(len(origin[key]) - _MOST_FILES_NAMED, 'more file')}, which --json lists"
    if errors := origin["validation"]:
        yield from f"Validation RMSE after epoch {errors['epoch']}: {error_lines(errors)}".split("\n")
    if earlier := origin["started_from"]:
        yield f"Started from {earlier['file'] or 'a saved model'}"
        yield from (f"  {line}" for line in _origin(earlier["origin"]))
