"""The versions of what users store, and the migrations between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class NewerVersionError(Exception):
    """The content is whole, but a later release wrote it."""


@dataclass(frozen=True)
class Format:
    """A kind of stored file, with the migrations that bring its older versions up to date.

    The first migration turns version 1 into version 2, and so on. Adding one is what raises the version.
    """

    name: str
    migrations: tuple[Callable[[Any], Any], ...] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def upgrade(self, state: Any, version: int) -> Any:
        """Return a state that was stored in `version` as the present version has it."""
        if version > self.version:
            raise NewerVersionError(f"it has format version {version} and this release reads {self.version}")
        for migrate in self.migrations[version - 1 :]:
            state = migrate(state)
        return state
