"""Building a potential from the recipe that a config gives and a model file keeps."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hvdtrain.config.schema import MaceOptions, ModelConfig
from hvdtrain.models.factories import build_from_factory
from hvdtrain.models.mace import Mace
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential, default_dtype
from hvdtrain.models.zbl import Zbl

log = logging.getLogger(__name__)

_SHAPE_KEYS = {
    "nequip": ("layers", "l_max", "features", "radial_hidden", "radial_basis", "parity"),
    "mace": ("layers", "l_max", "features", "radial_hidden", "radial_basis"),
}


@dataclass(frozen=True)
class Recipe:
    """All that decides a model apart from its weights."""

    name: str
    elements: list[str]
    cutoff: float
    dtype: str
    settings: dict[str, Any]
    zbl: bool = False

    @classmethod
    def from_config(cls, model: ModelConfig, dtype: str, elements: list[str], neighbours: float) -> "Recipe":
        keys = _SHAPE_KEYS.get(model.name, ())
        for key in _SHAPE_KEYS["nequip"]:
            if key not in keys and getattr(model, key) != ModelConfig.model_fields[key].default:
                log.warning(
                    "model.%s has no effect on %s, which takes its settings from model.options.", key, model.name
                )
        settings = MaceOptions(**model.options).model_dump() if model.name == "mace" else dict(model.options)
        if keys:
            settings |= {key: getattr(model, key) for key in keys} | {"average_neighbours": neighbours}
        return cls(model.name, elements, model.cutoff, dtype, settings, model.zbl)

    def config_keys(self) -> dict[str, Any]:
        """The keys of `model` that give this recipe."""
        keys = _SHAPE_KEYS.get(self.name, ())
        options = {k: v for k, v in self.settings.items() if not keys or k not in (*keys, "average_neighbours")}
        shape = {key: self.settings[key] for key in keys}
        return {"name": self.name, "cutoff": self.cutoff, "zbl": self.zbl, "options": options} | shape

    @property
    def runs_users_code(self) -> bool:
        return self.name not in _SHAPE_KEYS

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float64": torch.float64}[self.dtype]

    def build(self, seed: int = 0) -> Potential:
        """A potential on the CPU, whose first weights depend on `seed` alone."""
        with torch.random.fork_rng(devices=[]), default_dtype(self.torch_dtype):
            torch.default_generator.manual_seed(seed)
            return Potential(
                self._network(), self.elements, self.cutoff, Zbl(self.elements, self.cutoff) if self.zbl else None
            )

    def _network(self) -> nn.Module:
        if self.name == "nequip":
            return NequIP(self.elements, self.cutoff, **self.settings, dtype=self.torch_dtype)
        if self.name == "mace":
            return Mace(self.elements, self.cutoff, **self.settings)
        return build_from_factory(self.name, self.elements, self.cutoff, self.settings).to(self.torch_dtype)


def select_kernels(potential: Potential, mode: str) -> str:
    """Once the weights are loaded and on their device. Returns what was chosen, for the log."""
    network = potential.network
    return network.use_kernels(mode) if isinstance(network, NequIP) else "the model's own"  # type: ignore[arg-type]
