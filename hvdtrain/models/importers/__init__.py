"""Other packages' model files, as hvdtrain models. No such package is needed, and nothing in a file is run."""

import hashlib
import os
from dataclasses import replace

from hvdtrain import __version__
from hvdtrain.models.importers.nequix import is_nequix, read_nequix
from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError
from hvdtrain.models.importers.sevennet import is_sevennet, read_sevennet
from hvdtrain.models.importers.torch_files import Archive
from hvdtrain.models.saving import SavedModel, is_safetensors
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path

__all__ = ["import_model", "read_model"]

_KINDS = "SevenNet's .pth, Nequix's .nqx, nequip's .ckpt and .nequip.zip, and MACE's .model"


def read_model(location: str | os.PathLike[str], trust_code: bool = False) -> SavedModel:
    """From an hvdtrain model or run folder, or from any file that `import_model` reads."""
    path = user_path(location)
    if path.is_dir() or is_safetensors(_content(location, 16)):
        return SavedModel.read(path, trust_code)
    return import_model(path)


def import_model(location: str | os.PathLike[str]) -> SavedModel:
    path, content = user_path(location), _content(location)
    try:
        source, model, version = _convert(content)
    except (UnsupportedError, InputError) as error:
        raise InputError(
            f"Cannot import {path}: hvdtrain has no exact equivalent of {str(error).rstrip('.')}. Choose a model "
            "without that, or run this one in its own package."
        ) from None
    except Exception as error:  # a file can hold anything where a setting or a tensor should be
        cause = "it lacks" if isinstance(error, KeyError) else f"{type(error).__name__}:"
        unexpected = f"it is damaged or laid out in an unknown way ({cause} {' '.join(str(error).split()):.200})"
        raise InputError(
            f"Cannot import {path}: {error if isinstance(error, UnreadableError) else unexpected}. Check that it is "
            f"the right file and was copied whole. hvdtrain imports {_KINDS}."
        ) from None
    origin = {
        "source": source,
        "file": path.name,
        "sha256": hashlib.sha256(content).hexdigest(),
        "imported_with": __version__,
    }
    return replace(model, origin=origin | ({"source_version": version} if version else {}))


def _content(location: str | os.PathLike[str], size: int = -1) -> bytes:
    path = user_path(location)
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from None


def _convert(content: bytes) -> tuple[str, SavedModel, str | None]:
    """The package that wrote it, the model, and the package's version if the file has it."""
    if is_nequix(content):
        return "Nequix", *read_nequix(content)
    if not content.startswith(b"PK\x03\x04"):
        raise UnreadableError("it is no model file of a known kind" if content else "it is empty")
    archive = Archive(content)
    if "constants.pkl" in archive:
        raise UnreadableError("it is a model compiled to TorchScript, and not the file that it was compiled from")
    if "data.pkl" not in archive:
        raise UnreadableError("it is a zip archive without a model")
    stored = archive.load()
    if is_sevennet(stored):
        return "SevenNet", *read_sevennet(stored)
    raise UnreadableError("it is a torch file, but holds no whole model of a known package")
