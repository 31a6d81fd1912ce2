"""The blocks that a MACE can be built from. The defaults are `mace_run_train`'s, and are part of the model format."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from hvdtrain.config.schema import Section
from hvdtrain.config.values import Count, CountOrZero, Switch


class Options(Section):
    """The keys of `model.options` for MACE."""

    correlation: Count = Field(default=3, le=4)
    max_ell: CountOrZero = Field(default=3, le=3)
    first_self_connection: Switch = False
    density: Switch = False
    readout_hidden: CountOrZero = Field(default=16, le=4096)
    frequencies: list[float] | None = None
    envelope_order: Count = Field(default=5, le=48)
    agnesi: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None  # a, q and p

    @field_validator("agnesi", mode="before")
    @classmethod
    def _usual_constants(cls, value: Any) -> Any:
        if value is True:
            return [1.0805, 0.9183, 4.5791]
        return None if value is False else value
