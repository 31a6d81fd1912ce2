"""Building a potential from the recipe that a config gives and a model file keeps."""

from dataclasses import dataclass
from typing import Any

import torch

from hvdtrain.config.schema import ModelConfig
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential

_NEQUIP_SETTINGS = ("layers", "l_max", "features", "parity", "radial_hidden", "radial_basis")


@dataclass(frozen=True)
class Recipe:
    """All that decides a model apart from its weights."""

    name: str
    elements: list[str]
    cutoff: float
    dtype: str
    settings: dict[str, Any]

    @classmethod
    def from_config(cls, model: ModelConfig, dtype: str, elements: list[str], neighbours: float) -> "Recipe":
        settings = {name: getattr(model, name) for name in _NEQUIP_SETTINGS}
        return cls(model.name, elements, model.cutoff, dtype, settings | {"average_neighbours": neighbours})

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float64": torch.float64}[self.dtype]

    def build(self, seed: int = 0) -> Potential:
        """A potential on the CPU, whose first weights depend on `seed` alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = NequIP(self.elements, self.cutoff, **self.settings, dtype=self.torch_dtype)
        return Potential(network, self.elements, self.cutoff)


def select_kernels(potential: Potential, mode: str) -> str:
    """Once the weights are loaded and on their device. Returns what was chosen, for the log."""
    network = potential.network
    return network.use_kernels(mode) if isinstance(network, NequIP) else "the model's own"  # type: ignore[arg-type]
