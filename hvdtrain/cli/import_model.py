"""Convert a SevenNet, Nequix, nequip or MACE model file."""

import argparse
import json
from pathlib import Path

from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the other package's file; its kind is told from its content")
    parser.add_argument("output", metavar="OUT.safetensors", help="the hvdtrain model to write")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.models.importers import import_model
    from hvdtrain.models.saving import MODEL
    from hvdtrain.runtime.files import explained_write, user_path

    source, output = user_path(arguments.source), user_path(arguments.output)
    if source.is_dir():
        raise InputError(f"{source} is a folder. Name the model's file.")
    if _format(source) == MODEL.name:
        raise InputError(f"{source} is an hvdtrain model already. Use it as it is.")
    with explained_write(output):
        if output.exists() and _format(output) != MODEL.name:
            raise InputError(f"{output} exists and is no hvdtrain model, so it is not replaced. Choose another name.")
        if not output.parent.is_dir():
            raise InputError(f"The folder {output.parent} does not exist. Create it, or choose another.")
    model = import_model(source)
    model.write(output)
    recipe = model.recipe
    heads = f" and the heads {', '.join(recipe.heads)}" if len(recipe.heads) > 1 else ""
    print(
        f"Wrote {output}: a {model.origin['source']} model with {len(recipe.elements)} "
        f"element{'s' * (len(recipe.elements) > 1)}, a cutoff of {recipe.cutoff:g} Å{heads}."
    )
    return 0


def _format(path: Path) -> str | None:
    """That in the header of a safetensors file."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return json.loads(file.read(size))["__metadata__"]["format"] if size < path.stat().st_size else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
