"""model.safetensors: a recipe and weights, and nothing that could run as code."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hvdtrain.models.mace.stored import stored_shapes, stored_weights
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path, write_atomically
from hvdtrain.runtime.formats import Format, NewerVersionError

MODEL_FILE = "model.safetensors"

_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def is_safetensors(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is a safetensors file.

    Such a file begins with the length of its header in eight bytes, and the header is JSON.
    """
    return start[4:9] == b"\0\0\0\0{"


def recipe_from_1(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe of version 1 in the form of version 2, which added outputs and two settings of NequIP."""
    added = {"radial_knots": None, "self_connections": None} if recipe["name"] == "nequip" else {}
    return recipe | {"outputs": [], "settings": recipe["settings"] | added}


def _from_1(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"recipe": recipe_from_1(state["recipe"])}


def model_from_2(recipe: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the recipe and weights of version 2 in the form of version 3.

    Version 3 has a row for each head, and runs MACE without mace-torch.
    """
    recipe = recipe | {"heads": ["default"], "zbl_form": {}, "stored_shapes": {}, "core": False}
    if recipe["name"] == "mace":
        recipe["settings"] = recipe["settings"] | {"radial_knots": None}
        weights = stored_weights(recipe, weights)
        recipe["stored_shapes"] = stored_shapes(weights)
    by_head = {name: weights[name][None] for name in ("reference_energies", "scale")}
    return {"recipe": recipe, "weights": weights | by_head}


def _from_2(state: dict[str, Any]) -> dict[str, Any]:
    return state | model_from_2(state["recipe"], state["weights"]) | {"origin": {}}


def weights_from_3(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of version 3 in the form of version 4.

    Version 4 has a floor for each pair of elements, where one served them all.
    """
    if "core.shortest" not in weights:
        return weights
    weights = dict(weights)
    elements = len(weights["core.limits"])
    weights["core.floors"] = weights.pop("core.shortest").repeat(elements, elements)
    return weights


def recipe_from_3(recipe: dict[str, Any], fine_tuned: bool, lacks_caveats: bool) -> dict[str, Any]:
    """Return a recipe of version 3 in the form of version 4, which added caveats."""
    caveats: list[dict[str, Any]] = [{"kind": "unrecorded", "head": None, "elements": []}] if lacks_caveats else []
    return recipe | {"core_may_be_narrow": recipe["core"] and fine_tuned, "caveats": caveats}


def _no_frames() -> np.ndarray:
    return np.zeros(0, np.int32)


def _from_3(state: dict[str, Any]) -> dict[str, Any]:
    origin = state["origin"]
    recipe = recipe_from_3(state["recipe"], bool(origin.get("started_from")), lacks_caveats="source" not in origin)
    return state | {"recipe": recipe, "weights": weights_from_3(state["weights"]), "trained_on": _no_frames()}


def recipe_from_4(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe of version 4 in the form of version 5, which added states and settings of NequIP."""
    added = {"products": 1, "first_l_max": None, "radial_decay": False} if recipe["name"] == "nequip" else {}
    return recipe | {"states": {}, "takes_states": False, "settings": recipe["settings"] | added}


def _from_4(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"recipe": recipe_from_4(state["recipe"])}


MODEL = Format("hvdtrain-model", (_from_1, _from_2, _from_3, _from_4))


@dataclass(frozen=True)
class SavedModel:
    """The content of a model file."""

    recipe: Recipe
    weights: Mapping[str, Tensor]
    reading: dict[str, Any]  # the keys and units with which the training files were read
    origin: dict[str, Any] = field(default_factory=dict)  # where it came from, for `hvdtrain info`
    trained_on: np.ndarray = field(default_factory=_no_frames)  # the fingerprints of `SeenFrames`

    def write(self, path: Path) -> None:
        state = {"recipe": asdict(self.recipe), "weights": self.weights, "reading": self.reading, "origin": self.origin}
        write_atomically(path, tensor_files.encode(state | {"trained_on": self.trained_on}, MODEL))

    @classmethod
    def read(cls, location: str | os.PathLike[str], trust_code: bool = False) -> "SavedModel":
        """Read a model file, or the one in a run folder. A factory's model needs `trust_code`."""
        path = user_path(location)
        if path.is_dir():
            path = path / MODEL_FILE
        try:
            content = path.read_bytes()
            state = tensor_files.decode(content, MODEL)
        except OSError as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from None
        except NewerVersionError as error:
            raise InputError(f"Cannot read the model {path}: {error}. Upgrade hvdtrain.") from None
        except tensor_files.DamagedError as error:
            raise InputError(f"Cannot read the model {path}: {_diagnosis(path, content, error)}") from None
        recipe = Recipe(**state["recipe"])
        if recipe.architecture.runs_users_code and not trust_code:
            raise InputError(
                f"{path} is built by {recipe.name} with the options {recipe.settings}, and importing that runs code. "
                "If you trust it, pass --trust-code, or trust_code=True to Calculator."
            )
        return cls(recipe, state["weights"], state["reading"], state["origin"], state["trained_on"])

    def build(self) -> Potential:
        """Return the potential with these weights, on the CPU and in eval mode."""
        potential = self.recipe.build(for_loading=True)
        self.recipe.load_weights(potential, self.weights)
        return potential.eval()


def _diagnosis(path: Path, content: bytes, error: tensor_files.DamagedError) -> str:
    """Return why a file is no readable model, and the cure."""
    cure = f"Use the {MODEL_FILE} of an hvdtrain run folder."
    is_pickle = content.startswith(_PICKLE_STARTS)
    is_foreign = is_pickle or content.startswith(b"{")
    if is_safetensors(content) or not is_foreign:
        return f"{error}. {cure}"
    if is_pickle:
        problem = "it looks like a pickle, which could run code and is never loaded"
    else:
        problem = "it is no hvdtrain model"
    return (
        f"{problem}. {cure} If it is a SevenNet, Nequix, nequip or MACE model, convert it first: "
        f"`hvdtrain import {shlex.quote(str(path))} OUT.safetensors`."
    )
