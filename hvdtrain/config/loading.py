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
from hvdtrain.runtime.text import decoded, shortened, visible

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
S = TypeVar("S", bound=Section)

MAX_BYTES = 4_000_000
_MOST_PROBLEMS_SHOWN = 10


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Return the config in a YAML file or a dict, after the KEY=VALUE `overrides`. A bad one raises InputError."""
    if isinstance(source, Config):
        if not overrides:
            return source
        source = source.model_dump(exclude_unset=True, warnings=False)
    locations: dict[KeyPath, str] = {}  # where each key was set, for messages
    if isinstance(source, Mapping):
        where = "config"
        content = _plain(source)
    else:
        where = str(source)
        content, locations = _read_file(source)
    explanation = explain_other_trainers_config(content)
    if explanation:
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


def _read_file(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Return a config file's content, and the file and line of each of its keys."""
    content, lines = read_yaml(text_of_small_file(path), str(path))
    if content is None:
        content = {}
    if not isinstance(content, dict):
        raise InputError(
            f"{path} is not a config: it must hold lines of `key: value`. `hvdtrain init DIR` writes an example."
        )
    return content, {key: f"{path}, line {line}" for key, line in lines.items()}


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
    """Return the schema's default for each dotted key that has one."""
    defaults = {}
    for path, field in all_keys():
        if not is_section(field) and not field.is_required():
            defaults[".".join(path)] = field.default
    return defaults


def with_defaults(section: S, defaults: Mapping[str, Any], prefix: str = "") -> S:
    """Return a copy in which the keys that the user has not set have these `defaults`, which are by dotted key."""
    values = {}
    for name, value in section:
        if isinstance(value, Section):
            value = with_defaults(value, defaults, f"{prefix}{name}.")
        elif name not in section.model_fields_set:
            value = defaults.get(prefix + name, value)
        values[name] = value
    return section.model_construct(section.model_fields_set, **values)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy with these `values`, which are by dotted key and replace the user's too."""
    for key, value in values.items():
        section_name, name = key.split(".")
        section = getattr(config, section_name).model_copy(update={name: value})
        config = config.model_copy(update={section_name: section})
    return config


def text_of_small_file(source: str | os.PathLike[str]) -> str:
    """Return the text of a config or of a file like it, and refuse one that is too large to be that."""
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
    return decoded(content).rstrip("\x1a")  # Ctrl-Z ends DOS files


class _Dumper(yaml.SafeDumper):
    """A YAML writer that quotes text such as 1e3, which PyYAML takes for text and our reader for a number."""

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
    """Set a KEY=VALUE override in `content`, and return its key."""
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
    """Return the message for one of pydantic's problems. `where` names the config, if no line can be named."""
    key = tuple(map(str, problem["loc"]))
    location = _location_of(key, locations) or where
    name = shortened(".".join(key))
    if problem["type"] == "extra_forbidden":
        return f"{location}: unknown key {name}. {_suggestion(key)}"
    if problem["type"] == "missing":
        return f"{location}: {name} is required. Add it to the config, or pass {name}=... as an argument."
    if problem["type"] == "model_type":
        rule = "must be a section of indented `key: value` lines"
    else:
        rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    value = problem["input"]
    is_quoted_number = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", value)
    cure = " Write a number without quotes." if is_quoted_number else ""
    return f"{location}: {name} {rule}, but is {visible(reprlib.repr(value))}.{cure}"


def _location_of(key: KeyPath, locations: dict[KeyPath, str]) -> str | None:
    """Return where a key was set, or else the innermost section that holds it."""
    for depth in range(len(key), 0, -1):
        if key[:depth] in locations:
            return locations[key[:depth]]
    return None


def _suggestion(key: KeyPath) -> str:
    """Return a sentence that says what an unknown key was probably meant to be."""
    known = [path for path, _ in all_keys()]
    if key[:2] == ("data", "per_file"):
        known = [path for path, _ in all_keys(PerFileConfig, key[:3])]
    siblings = [path[-1] for path in known if path[:-1] == key[:-1]]
    name = key[-1].lower()
    elsewhere = [".".join(path) for path in known if name in (path[-1], ".".join(path))]
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}? Keys are nested by indentation."
    ours = our_key_for(key[-1])
    if ours:
        return f"hvdtrain's key for that is {ours}."
    nearest = difflib.get_close_matches(name[:100], siblings, n=1, cutoff=0)[0]
    return f"The nearest valid name is {'.'.join((*key[:-1], nearest))}. Valid here: {', '.join(siblings)}."
