"""Convert a SevenNet, Nequix, nequip or MACE model file."""

import argparse
from pathlib import Path

from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the other package's file; its kind is told from its content")
    parser.add_argument("output", metavar="OUT.safetensors", help="the hvdtrain model to write, which must not exist")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.models.importers import import_model
    from hvdtrain.models.saving import MODEL
    from hvdtrain.runtime.files import explained_write, user_path

    source = user_path(arguments.source)
    output = user_path(arguments.output)
    if source.is_dir():
        raise InputError(f"{source} is a folder. Name the model's file.")
    if _format(source) == MODEL.name:
        raise InputError(f"{source} is an hvdtrain model already. Use it as it is.")
    with explained_write(output):
        if output.exists() or output.is_symlink():
            raise InputError(f"{output} exists, and is not replaced. Choose another name, or delete it first.")
        if not output.parent.is_dir():
            raise InputError(f"The folder {output.parent} does not exist. Create it, or choose another.")
    model = import_model(source)
    model.write(output)
    recipe = model.recipe
    heads = f" and the heads {', '.join(recipe.heads)}" if len(recipe.heads) > 1 else ""
    elements = "1 element" if len(recipe.elements) == 1 else f"{len(recipe.elements)} elements"
    print(f"Wrote {output}: a {model.origin['source']} model with {elements}, a cutoff of {recipe.cutoff:g} Å{heads}.")
    return 0


def _format(path: Path) -> str | None:
    """Return the format that a safetensors file declares, or None for any other file."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():  # a pipe can be read only once
        return None
    try:
        with safe_open(path, framework="numpy") as file:
            return (file.metadata() or {}).get("format")
    except (OSError, SafetensorError):
        return None
