"""YAML read as people mean it, with the line of every key.

PyYAML follows YAML 1.1, in which 1e-3 is text, 12:00:00 is 43200, the element No is False and a repeated
key silently wins. So PyYAML only parses here, and plain values are typed by the rules of YAML 1.2.
"""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.errors import InputError

MAX_BYTES = 4_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with aliases expanded

KeyPath = tuple[str, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(_[0-9]{3}){0,6}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_UNTAGGED = "?"


class _Composer(yaml.BaseLoader):
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTAGGED

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested deeper than {MAX_DEPTH} levels", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class YamlDocument:
    """`value` is the content. `lines` gives the line of each key, by its path."""

    def __init__(self, text: str, origin: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._origin = origin
        self._values = 0
        try:
            root = yaml.compose(text, Loader=_Composer)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(
                f"{origin}, line {line}: the character {chr(error.character)!r} is not allowed. Delete it."
            ) from None
        self.value = None if root is None else self._build(root, ())

    @classmethod
    def read(cls, path: Path) -> "YamlDocument":
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(
                f"Cannot read the config {path}: {error.strerror}. Check the path, or write an example with "
                "`hvdtrain init DIR`."
            ) from None
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it a data file?")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        # A byte of another encoding does no harm in a comment; in a value, _scalar refuses it.
        return cls(text.rstrip("\x1a"), str(path))

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> InputError:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        line = "".join(text.splitlines()[mark.line : mark.line + 1])
        problem = " ".join(part for part in (error.context, error.problem) if part)
        if "\t" in line:
            cure = "YAML does not allow tabs here: use spaces."
        elif "\xa0" in "".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1]):
            cure = "This line or the one before has a no-break space, as from a web page. Type a plain space."
        elif line.startswith("```"):
            cure = "Delete the lines of backticks, which came with a copy from a web page."
        elif "alias" in problem:
            cure = "Put a pattern that starts with * in quotes."
        elif "escape" in problem:
            cure = "Put a path with backslashes in single quotes."
        else:
            cure = "Check the indentation, brackets and quotes, and that a space follows each colon."
        return InputError(f"{self._origin}, line {mark.line + 1}: {problem}. {cure}")

    def _refuse(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._origin}, line {node.start_mark.line + 1}: {problem}")

    def _build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise self._refuse(
                node,
                f"with aliases expanded, a config may hold {MAX_VALUES:,} values, {MAX_DEPTH} levels deep. "
                "Use fewer aliases, and globs for long lists of files.",
            )
        if node.tag not in (_UNTAGGED, "tag:yaml.org,2002:str"):
            raise self._refuse(node, f"the tag {node.tag} is not supported. Write the plain value.")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*path, str(place))) for place, item in enumerate(node.value)]
        return self._mapping(node, path)

    def _mapping(self, node: yaml.Node, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refuse(key_node, "a key must be a plain name.")
            key = key_node.value
            if key == "<<":
                bases = self._build(value_node, (*path, key))
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._refuse(key_node, "<< must merge a mapping.")
                    merged = base | merged
                continue
            if key in own:
                first = self.lines[(*path, key)]
                raise self._refuse(key_node, f"{key} is already set on line {first}. Keep one of the two.")
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            own[key] = self._build(value_node, (*path, key))
        return merged | own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if "\ufffd" in text:
            raise self._refuse(node, "this is not UTF-8 text. Save the file as UTF-8.")
        if node.style or node.tag != _UNTAGGED:
            return text
        if text[:1] in ("“", "‘", "„"):
            raise self._refuse(node, f"{text} has typographic quotes. Use straight ones.")
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else text
