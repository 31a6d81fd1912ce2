"""Other packages' model files, as hvdtrain models. No such package is needed, and nothing in a file is run."""

import hashlib
import os
from dataclasses import replace

from hvdtrain import __version__
from hvdtrain.models.importers.mace import is_mace, read_mace
from hvdtrain.models.importers.nequip_checkpoint import is_nequip_checkpoint, read_nequip_checkpoint
from hvdtrain.models.importers.nequip_package import is_nequip_package, read_nequip_package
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
    """Read an hvdtrain model or run folder, or any file that `import_model` reads."""
    path = user_path(location)
    if path.is_dir() or is_safetensors(_content(location, 16)):
        return SavedModel.read(path, trust_code)
    return import_model(path)


def import_model(location: str | os.PathLike[str]) -> SavedModel:
    """Convert another package's model file, and record where the model came from."""
    path = user_path(location)
    content = _content(location)
    try:
        source, model, version = _convert(content)
    except (UnsupportedError, InputError) as error:
        raise InputError(f"Cannot import {path}: {error}") from None
    except Exception as error:  # a file can hold anything where a setting or a tensor should be
        raise InputError(
            f"Cannot import {path}: {_problem(error)}. Check that it is the right file and was copied whole. hvdtrain "
            f"imports {_KINDS}."
        ) from None
    origin = {
        "source": source,
        "file": path.name,
        "sha256": hashlib.sha256(content).hexdigest(),
        "imported_with": __version__,
    }
    if version:
        origin["source_version"] = version
    return replace(model, origin=origin)


def _problem(error: Exception) -> str:
    """Return a clause that says what is wrong with a file whose conversion raised this error."""
    if isinstance(error, UnreadableError):
        return str(error)
    cause = "it lacks" if isinstance(error, KeyError) else f"{type(error).__name__}:"
    detail = " ".join(str(error).split())
    return f"it is damaged or laid out in an unknown way ({cause} {detail:.200})"


def _content(location: str | os.PathLike[str], size: int = -1) -> bytes:
    path = user_path(location)
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from None


def _convert(content: bytes) -> tuple[str, SavedModel, str | None]:
    """Return the name of the package that wrote a file, the model, and the package's version if it is stored."""
    if is_nequix(content):
        return "Nequix", *read_nequix(content)
    if not content:
        raise UnreadableError("it is empty")
    if not content.startswith(b"PK\x03\x04"):
        raise UnreadableError("it is no model file of a known kind")
    archive = Archive(content)
    if is_nequip_package(archive):
        return "nequip", *read_nequip_package(archive)
    if "constants.pkl" in archive:
        raise UnreadableError("it is a model compiled to TorchScript, and not the file that it was compiled from")
    if "data.pkl" not in archive:
        raise UnreadableError("it is a zip archive without a model")
    stored = archive.load()
    if is_sevennet(stored):
        return "SevenNet", *read_sevennet(stored)
    if is_nequip_checkpoint(stored):
        return "nequip", *read_nequip_checkpoint(stored)
    if is_mace(stored):
        return "MACE", *read_mace(stored)
    raise UnreadableError("it is a torch file, but holds no whole model of a known package")
