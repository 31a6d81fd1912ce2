"""From a file or a dict, and KEY=VALUE overrides, to a validated Config."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from hvdtrain.config.other_trainers import explain_other_trainers_config, our_key_for
from hvdtrain.config.schema import Config, PerFileConfig, Section
from hvdtrain.config.yaml_reader import KeyPath, read_yaml
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.text import USER_TEXT, shortened, visible

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
S = TypeVar("S", bound=Section)

MAX_BYTES = 4_000_000
_MOST_PROBLEMS_SHOWN = 10


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    locations: dict[KeyPath, str] = {}
    if isinstance(source, Config):
        if not overrides:
            return source
        source = source.model_dump(exclude_unset=True, warnings=False)
    if isinstance(source, Mapping):
        where, content = "config", _plain(source)
    else:
        where, (content, lines) = str(source), read_yaml(text_of_small_file(source), str(source))
        content = {} if content is None else content
        locations = {key: f"{where}, line {line}" for key, line in lines.items()}
        if not isinstance(content, dict):
            raise InputError(
                f"{where} is not a config: it must hold lines of `key: value`. `hvdtrain init DIR` writes an example."
            )
    if explanation := explain_other_trainers_config(content):
        raise InputError(f"{where} {explanation}")
    for override in overrides:
        key = _apply(override, content)
        locations = {other: place for other, place in locations.items() if other[: len(key)] != key}
        for depth in range(1, len(key) + 1):
            locations.setdefault(key[:depth], f"argument {shortened(override)}")
    try:
        return Config.model_validate({"data": {}} | content)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the spelling is the cause.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        messages = [_explain(problem, where, locations) for problem in problems[:_MOST_PROBLEMS_SHOWN]]
        raise InputError("\n".join(messages)) from None


def as_dict(config: Section) -> dict[str, Any]:
    return config.model_dump(warnings=False)


def as_yaml(config: Config) -> str:
    return yaml.dump(as_dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def all_keys(section: type[Section] = Config, path: KeyPath = ()) -> Iterator[tuple[KeyPath, FieldInfo]]:
    """Every key of the schema, each section before its members."""
    for name, field in section.model_fields.items():
        if field.exclude:
            continue
        yield (*path, name), field
        if is_section(field):
            yield from all_keys(field.annotation, (*path, name))  # type: ignore[arg-type]


def is_section(field: FieldInfo) -> bool:
    return isinstance(field.annotation, type) and issubclass(field.annotation, Section)


def default_values() -> dict[str, Any]:
    """By dotted key."""
    keys = ((path, field) for path, field in all_keys() if not (is_section(field) or field.is_required()))
    return {".".join(path): field.default for path, field in keys}


def with_defaults(section: S, defaults: Mapping[str, Any], prefix: str = "") -> S:
    """With other defaults, given by dotted key, for the keys that the user has not set."""
    values = {}
    for name, value in section:
        if isinstance(value, Section):
            value = with_defaults(value, defaults, f"{prefix}{name}.")
        elif name not in section.model_fields_set:
            value = defaults.get(prefix + name, value)
        values[name] = value
    return section.model_construct(section.model_fields_set, **values)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """`values` are by dotted key, and replace the user's too."""
    for key, value in values.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def text_of_small_file(source: str | os.PathLike[str]) -> str:
    try:
        with user_path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the config {source}: {error.strerror}. Check the path, or write an example with "
            "`hvdtrain init DIR`."
        ) from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is over {MAX_BYTES:,} bytes, too large for a config. Is it a data file?")
    return content.decode(USER_TEXT).rstrip("\x1a")  # Ctrl-Z ends DOS files


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e3, which PyYAML takes for text and our reader for a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = text[:1].isalpha() and text.lower() not in ("null", "true", "false")
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def _plain(value: Any) -> Any:
    """A copy in which paths, tuples and NumPy values are what YAML would have given."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _apply(override: str, content: dict[str, Any]) -> KeyPath:
    dotted, equals, text = override.partition("=")
    where = f"argument {shortened(override)}"
    if not equals or not dotted:
        raise InputError(f"The {where} must have the form KEY=VALUE, as in training.epochs=50.")
    *sections, name = dotted.split(".")
    for section in sections:
        if content.get(section) is None:
            content[section] = {}
        content = content[section]
        if not isinstance(content, dict):
            raise InputError(f"{where}: {shortened(section)} is a value and has no keys. Set it whole.")
    content[name] = read_yaml(text, where)[0]
    return (*sections, name)


def _explain(problem: ErrorDetails, where: str, locations: dict[KeyPath, str]) -> str:
    key = tuple(map(str, problem["loc"]))
    location = next((locations[key[:depth]] for depth in range(len(key), 0, -1) if key[:depth] in locations), where)
    name = shortened(".".join(key))
    if problem["type"] == "extra_forbidden":
        return f"{location}: unknown key {name}. {_suggestion(key)}"
    if problem["type"] == "missing":
        return f"{location}: {name} is required. Add it to the config, or pass {name}=... as an argument."
    if problem["type"] == "model_type":
        rule = "must be a section of indented `key: value` lines"
    else:
        rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    quoted_number = isinstance(problem["input"], str) and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", problem["input"])
    cure = " Write a number without quotes." if quoted_number else ""
    return f"{location}: {name} {rule}, but is {visible(reprlib.repr(problem['input']))}.{cure}"


def _suggestion(key: KeyPath) -> str:
    known = [path for path, _ in all_keys()]
    if key[:2] == ("data", "per_file"):
        known = [path for path, _ in all_keys(PerFileConfig, key[:3])]
    siblings = [path[-1] for path in known if path[:-1] == key[:-1]]
    name = key[-1].lower()
    if elsewhere := [".".join(path) for path in known if name in (path[-1], ".".join(path))]:
        return f"Did you mean {' or '.join(elsewhere)}? Keys are nested by indentation."
    if ours := our_key_for(key[-1]):
        return f"hvdtrain's key for that is {ours}."
    nearest = difflib.get_close_matches(name[:100], siblings, n=1, cutoff=0)[0]
    return f"The nearest valid name is {'.'.join((*key[:-1], nearest))}. Valid here: {', '.join(siblings)}."
