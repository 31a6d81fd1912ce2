"""The options that make other packages' networks of this family ours. Their defaults are part of the model format."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from hvdtrain.config.schema import Section
from hvdtrain.config.values import Count, Switch
from hvdtrain.kernels.layout import SILU_GAIN

# The degrees of a path's source, harmonic and target.
_Path = Annotated[list[Annotated[int, Field(ge=0, le=3)]], Field(min_length=3, max_length=3)]


class Options(Section):
    """The keys of `model.options` for NequIP."""

    paths: list[_Path] | None = None
    embedding_width: Annotated[Count, Field(le=4096)] | None = None
    frequencies: list[float] | None = None
    envelope_order: Count = Field(default=6, le=48)
    xplor_start: float | None = Field(default=None, gt=0)
    self_connection: Literal["element", "shared", "separate"] = "element"
    first_self_connection: Switch = False
    gate_gain: float = Field(default=SILU_GAIN, gt=0)
    norm: Switch = False
    element_scales: Switch = False
    head_biases: Switch = False
    solid_harmonics: Switch = False

    @field_validator("paths")
    @classmethod
    def _triangles(cls, paths: list[list[int]] | None) -> list[list[int]] | None:
        if paths is None:
            return None
        if [0, 0, 0] not in paths or any(2 * max(path) > sum(path) for path in paths):
            raise ValueError("must include [0, 0, 0], and no degree of a path may exceed the sum of the other two")
        return paths
