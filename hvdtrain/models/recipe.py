"""Building a potential from the recipe that a config gives and a model file keeps."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from hvdtrain.config.schema import Config, ModelConfig
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.states import State
from hvdtrain.kernels.choosing import Mode
from hvdtrain.models.abilities import abilities_of
from hvdtrain.models.architecture import Architecture, NetworkPlan
from hvdtrain.models.caveats import Caveat
from hvdtrain.models.factories import Factory
from hvdtrain.models.mace import MaceArchitecture
from hvdtrain.models.nequip import NequIPArchitecture
from hvdtrain.models.potential import Potential
from hvdtrain.models.repulsive_core import RepulsiveCore
from hvdtrain.models.states import StateEnergies
from hvdtrain.models.terms import Term
from hvdtrain.models.zbl import Zbl, ZblForm
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.precision import default_dtype
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import DEFAULT_HEAD, TARGETS

ARCHITECTURES: dict[str, Architecture] = {"nequip": NequIPArchitecture(), "mace": MaceArchitecture()}


def find_architecture(name: str) -> Architecture:
    """Return the architecture that a value of `model.name` stands for."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        return Factory()
    raise InputError(
        f"model.name must be {', '.join(ARCHITECTURES)}, or of the form package.module:factory, but is {name!r:.80}."
    )


@dataclass(frozen=True)
class Recipe:
    """All that describes a model apart from its weights."""

    name: str
    elements: list[str]
    cutoff: float
    dtype: str
    settings: dict[str, Any]
    zbl: bool = False
    outputs: list[str] = field(default_factory=list)  # the targets that the network gives beside the energy
    heads: list[str] = field(default_factory=lambda: [DEFAULT_HEAD])
    zbl_form: dict[str, Any] = field(default_factory=dict)  # where another package's repulsion differs from ours
    stored_shapes: dict[str, list[int]] = field(default_factory=dict)  # of a MACE that began as mace-torch's module
    core: bool = False
    # Up to version 3 of the format, a core that fine-tuning added was fitted to the new frames alone.
    core_may_be_narrow: bool = False
    caveats: list[Caveat] = field(default_factory=list)
    states: dict[str, list[State]] = field(default_factory=dict)  # the charges and spins of each head, if recorded
    takes_states: bool = False  # whether they are inputs, as they are once a head has several

    @classmethod
    def from_config(
        cls,
        config: Config,
        elements: list[str],
        neighbours: float,
        heads: Sequence[str] = (DEFAULT_HEAD,),
        bond_length: float = 2.0,
    ) -> "Recipe":
        """Return the recipe of a new model. `neighbours` and `bond_length` are as in the data's `Statistics`."""
        model = config.model
        architecture = find_architecture(model.name)
        _refuse_idle_keys(model, architecture)
        settings = architecture.options(model.options)
        if architecture.shape_keys:
            settings |= {key: getattr(model, key) for key in architecture.shape_keys}
            settings["average_neighbours"] = neighbours
        if model.radial_decay:
            settings["bond_length"] = bond_length
        if model.products > 1 and len(elements) > 1:
            settings["elements_alike"] = True
        return cls(
            name=model.name,
            elements=elements,
            cutoff=model.cutoff,
            dtype=config.dtype,
            settings=settings,
            zbl=model.zbl,
            outputs=_network_outputs(config),
            heads=list(heads),
            core=model.repulsive_core,
        )

    def with_states(self, states: Mapping[str, list[State]]) -> "Recipe":
        """Return the recipe of a model that is trained on these states of each head."""
        takes_states = self.takes_states or any(len(of_head) > 1 for of_head in states.values())
        return replace(self, states=dict(states), takes_states=takes_states)

    @property
    def input_states(self) -> list[State]:
        """The states of all heads, in the order of the weights' rows. There are none unless they are inputs."""
        if not self.takes_states:
            return []
        return [list(state) for state in sorted({tuple(state) for state in chain(*self.states.values())})]

    def config_keys(self) -> dict[str, Any]:
        """Return the keys of `model` that the weights depend on, with their values."""
        options = dict(self.settings)
        shape = {key: options.pop(key) for key in self.architecture.shape_keys}
        if shape:
            for from_the_data in ("average_neighbours", "bond_length", "elements_alike"):
                options.pop(from_the_data, None)
        return {"name": self.name, "cutoff": self.cutoff, "zbl": self.zbl, "options": options} | shape

    @property
    def architecture(self) -> Architecture:
        return find_architecture(self.name)

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float64": torch.float64}[self.dtype]

    def build(self, seed: int = 0, for_loading: bool = False) -> Potential:
        """Return a potential on the CPU, whose first weights depend on `seed` alone.

        One that is built `for_loading` must be given stored weights before it is used.
        """
        if len(self.heads) > 1 and not self.architecture.has_heads:
            raise InputError(
                f"The frames belong to the heads {', '.join(self.heads)}, but {self.name} has only one readout. Give "
                "all frames one head in data.per_file, or use nequip or mace."
            )
        with torch.random.fork_rng(devices=[]), default_dtype(self.torch_dtype):
            torch.default_generator.manual_seed(seed)
            network = self.architecture.build(self._network_plan(for_loading))
            if self.takes_states:
                abilities_of(network).embed_states(self.input_states)
            return Potential(network, self.elements, self.cutoff, self._terms(), self.outputs, len(self.heads))

    def _network_plan(self, for_loading: bool) -> NetworkPlan:
        return NetworkPlan(
            name=self.name,
            elements=self.elements,
            cutoff=self.cutoff,
            dtype=self.torch_dtype,
            settings=self.settings,
            outputs=self.outputs,
            heads=len(self.heads),
            stored_shapes=self.stored_shapes,
            for_loading=for_loading,
        )

    def _terms(self) -> list[Term]:
        terms: list[Term] = []
        if self.zbl:
            terms.append(Zbl(self.elements, self.cutoff, ZblForm(**self.zbl_form)))
        if self.takes_states:
            terms.append(StateEnergies(self.input_states, len(self.heads)))
        if self.core:
            terms.append(RepulsiveCore(self.elements, self.cutoff))
        return terms

    def load_weights(self, potential: Potential, weights: Mapping[str, Tensor]) -> None:
        """Copy the weights into a potential of this recipe, or refuse them if they do not fit."""
        try:
            potential.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"The saved weights do not fit the model that {self.name} builds now. Use the version of its code that "
                f"trained them. {' '.join(str(error).split())[:600]}"
            ) from None

    def batch_builder(self, ranks: Ranks, split_above: int | None) -> BatchBuilder:
        """Return a builder of batches that have the labels which this model can predict."""
        targets = [target for target in TARGETS if target.from_energy or target.name in self.outputs]
        states = self.states if self.takes_states else None
        dtype = self.torch_dtype
        return BatchBuilder(self.elements, self.cutoff, dtype, targets, self.heads, ranks, split_above, states)


def _refuse_idle_keys(model: ModelConfig, architecture: Architecture) -> None:
    """Refuse a key of `model` that is set although only other architectures follow it."""
    shape_keys: set[str] = set()
    for other in ARCHITECTURES.values():
        shape_keys.update(other.shape_keys)
    for key in sorted(shape_keys.difference(architecture.shape_keys)):
        if getattr(model, key) != ModelConfig.model_fields[key].default:
            raise InputError(
                f"model.{key} has no effect on {model.name}. Remove it; that model's own settings go in model.options."
            )


def _network_outputs(config: Config) -> list[str]:
    """Return the names of the trained targets that do not follow from the energy."""
    outputs = []
    for target in TARGETS:
        is_trained = config.loss.weights[target.name] or config.second_loss.weights[target.name]
        if is_trained and not target.from_energy:
            outputs.append(target.name)
    return outputs


def add_state_energies(potential: Potential, recipe: Recipe, head: str, energies: Sequence[float]) -> None:
    """Add to the constant energies of a head's states, if the potential has any."""
    term = potential.term(StateEnergies)
    if term is not None:
        places = [recipe.input_states.index(state) for state in recipe.states[head]]
        term.energies[recipe.heads.index(head), places] += term.energies.new_tensor(energies)


def select_kernels(potential: Potential, mode: str) -> str:
    """Choose the potential's kernels, and return a description of the choice for the log.

    The weights must already be loaded and on their device.
    """
    if mode not in ("auto", "fused", "torch"):
        raise InputError(f"kernels must be auto, fused or torch, not {mode!r}.")
    return potential.abilities.use_kernels(cast(Mode, mode))
