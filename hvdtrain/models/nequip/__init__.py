"""NequIP (Batzner et al., Nature Communications 13, 2453, 2022)."""

from hvdtrain.models.nequip.network import NequIP

__all__ = ["NequIP"]
