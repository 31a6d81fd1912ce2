"""The MACE of mace-torch, as a function of edge vectors."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase.data import atomic_numbers
from pydantic import Field, ValidationError
from torch import Tensor, nn

from hvdtrain.config.schema import Section
from hvdtrain.config.values import Count, CountOrZero
from hvdtrain.graph import Graph
from hvdtrain.models.architecture import Architecture
from hvdtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from hvdtrain.models.recipe import Recipe


class _Options(Section):
    correlation: Count = Field(default=3, le=4)
    max_ell: CountOrZero = Field(default=3, le=3)


class MaceArchitecture(Architecture):
    shape_keys = ("layers", "l_max", "features", "radial_hidden", "radial_basis")
    defaults: Mapping[str, Any] = {"model.layers": 2, "model.l_max": 1, "model.radial_hidden": [64, 64, 64]}

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return _Options(**given).model_dump()
        except ValidationError:
            raise InputError(
                f"model.options of mace may hold correlation (1 to 4) and max_ell (0 to 3), but is {given!r:.200}."
            ) from None

    def build(self, recipe: "Recipe", blank: bool) -> nn.Module:
        if isinstance(recipe.settings["features"], list):
            raise InputError("model.features must be one number for mace, whose rotation orders share their channels.")
        return Mace(recipe.elements, recipe.cutoff, **recipe.settings)


class Mace(nn.Module):
    """With the blocks that `mace_run_train` takes by default."""

    def __init__(
        self,
        elements: list[str],
        cutoff: float,
        *,
        layers: int,
        l_max: int,
        features: int,
        radial_hidden: list[int],
        radial_basis: int,
        average_neighbours: float,
        correlation: int,
        max_ell: int,
    ) -> None:
        super().__init__()
        modules, o3 = _import_mace()
        blocks = modules.interaction_classes
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript has much to say about e3nn 0.4.4
            self.mace = modules.MACE(
                r_max=cutoff,
                num_bessel=radial_basis,
                num_polynomial_cutoff=5,
                max_ell=max_ell,
                interaction_cls=blocks["RealAgnosticResidualInteractionBlock"],
                interaction_cls_first=blocks["RealAgnosticInteractionBlock"],
                num_interactions=layers,
                num_elements=len(elements),
                hidden_irreps=o3.Irreps([(features, (degree, (-1) ** degree)) for degree in range(l_max + 1)]),
                MLP_irreps=o3.Irreps("16x0e"),
                atomic_energies=np.zeros(len(elements)),
                avg_num_neighbors=average_neighbours,
                atomic_numbers=[atomic_numbers[symbol] for symbol in elements],
                correlation=correlation,
                use_reduced_cg=False,
                gate=torch.nn.functional.silu,
                radial_MLP=radial_hidden,
            )
        self._elements = len(elements)

    def forward(self, graph: Graph) -> Tensor:
        vectors, atoms = graph.edge_vectors, len(graph.species)
        # MACE adds `shifts` to the difference of two positions, so with all atoms at the origin they are the vectors.
        data = {
            "positions": vectors.new_zeros(atoms, 3),
            "shifts": vectors,
            "unit_shifts": torch.zeros_like(vectors),
            "cell": vectors.new_zeros(3 * graph.frames, 3),
            "edge_index": graph.edge_index,
            "node_attrs": nn.functional.one_hot(graph.species, self._elements).to(vectors.dtype),
            "batch": graph.batch,
            "ptr": torch.searchsorted(graph.batch, torch.arange(graph.frames + 1, device=vectors.device)),
        }
        return self.mace(data, training=self.training, compute_force=False)["node_energy"]


def _import_mace() -> tuple[Any, Any]:
    try:
        # mace-torch prints a notice on import, which would spoil --json.
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from mace import modules  # isort: skip  (first, because it lets e3nn 0.4.4 load its constants)
            from e3nn import o3
    except ModuleNotFoundError as error:
        raise InputError(f"The model mace needs the extra `mace` ({error}). Run `pip install mace-torch`.") from None
    return modules, o3
