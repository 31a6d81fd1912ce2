"""YAML read as people mean it, with the line of every key.

PyYAML follows YAML 1.1, in which 1e-3 is text, 12:00:00 is 43200, the element No is False and a repeated
key silently wins. This loader types plain values by the rules of YAML 1.2.
"""

import re
from typing import Any, ClassVar, NamedTuple

import yaml

from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.text import shortened

MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with aliases expanded

KeyPath = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_PLAIN = {
    "null": (r"~|null|", lambda text: None),
    "bool": (r"true|false", lambda text: text.lower() == "true"),
    "int": (r"[-+]?[0-9]{1,18}(_[0-9]{3}){0,6}", int),
    "float": (r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", float),
    "merge": (r"<<", str),
}
# What to say of a syntax error, by a pattern in its line and the one before, or in PyYAML's message.
_CURES = {
    "\t": "YAML does not allow tabs here: use spaces.",
    "\xa0": "This line or the one before has a no-break space, as from a web page. Type a plain space.",
    "```": "Delete the lines of backticks, which came with a copy from a web page.",
    "alias": "Put a pattern that starts with * in quotes.",
    "escape": "Put a path with backslashes in single quotes.",
}
_USUAL_CURE = "Check the indentation, brackets and quotes, and that a space follows each colon."


class _Refusal(yaml.MarkedYAMLError):
    """Valid YAML that a config may not hold. Its message already has the cure."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Extent(NamedTuple):
    """How much a node holds, with its aliases expanded."""

    values: int
    levels: int


class _Loader(yaml.SafeLoader):
    """A loader that notes each key's line, and refuses tags, repeated keys and documents that expand without bound."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[KeyPath, int] = {}
        self._path: list[str] = []
        self._values = 0  # so far, in the whole document
        self._deepest = 0  # the deepest level so far in the node that is being read
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Read the next node. `index` is its key's node or its place in a list, and None if it is a key itself."""
        event = self.peek_event()
        if getattr(event, "tag", None) not in (None, f"{_TAG}str"):
            raise _Refusal(f"the tag {shortened(event.tag)} is not supported. Write the plain value", event.start_mark)
        values_before = self._values
        deepest_before = self._deepest
        level = len(self._path)
        extent = self._known_extent(event, index)
        self._values += extent.values
        self._deepest = level + extent.levels
        self._require_within_limits(event.start_mark)

        self._path.append(str(getattr(index, "value", index)))
        if isinstance(index, yaml.Node):
            self._note_key(index)
        node: Any = super().compose_node(parent, index)
        self._path.pop()

        self._extents.setdefault(node, _Extent(self._values - values_before, self._deepest - level))
        self._deepest = max(deepest_before, self._deepest)
        if isinstance(node, yaml.ScalarNode):
            _require_plain_text(node)
        return node

    def _known_extent(self, event: Any, index: Any) -> _Extent:
        """Return what a node adds before its members are read, which for an alias is all that it stands for."""
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            # An anchor without an extent is still being read, so it holds itself.
            return self._extents.get(self.anchors[event.anchor], _Extent(MAX_VALUES, 0))
        return _Extent(values=0 if index is None else 1, levels=0)

    def _require_within_limits(self, mark: Any) -> None:
        if self._values > MAX_VALUES:
            limit = f"with aliases expanded, a config may hold {MAX_VALUES:,} values"
            raise _Refusal(f"{limit}. Use globs for long lists of files", mark)
        if self._deepest > MAX_DEPTH:
            raise _Refusal(f"nested deeper than {MAX_DEPTH} levels", mark)

    def _note_key(self, key: yaml.Node) -> None:
        """Record a key's line, and make it text whatever it looks like."""
        if not isinstance(key, yaml.ScalarNode):
            raise _Refusal("a key must be a plain name", key.start_mark)
        if key.value == "<<":
            return
        path = tuple(self._path[1:])
        if path in self.lines:
            problem = f"{shortened(key.value)} is already set on line {self.lines[path]}. Keep one of the two"
            raise _Refusal(problem, key.start_mark)
        self.lines[path] = key.start_mark.line + 1
        key.tag = f"{_TAG}str"


def _require_plain_text(node: yaml.ScalarNode) -> None:
    """Refuse the traces of another encoding or of a word processor."""
    if "\ufffd" in node.value:
        raise _Refusal("this is not UTF-8 text. Save the file as UTF-8", node.start_mark)
    if not node.style and node.value[:1] in ("“", "‘", "„"):
        raise _Refusal(f"{shortened(node.value)} has typographic quotes. Use straight ones", node.start_mark)


for _name, (_pattern, _convert) in _PLAIN.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$", re.IGNORECASE), None)
    _Loader.add_constructor(_TAG + _name, lambda _, node, convert=_convert: convert(node.value))  # type: ignore[misc]


def read_yaml(text: str, source: str) -> tuple[Any, dict[KeyPath, int]]:
    """The content, and the line of each key by its path. `source` names the text in messages."""
    if text.count(",") + text.count("\n") > 2 * MAX_VALUES:  # PyYAML would take many seconds to find that out
        raise InputError(
            f"{source} is too long: a config may hold {MAX_VALUES:,} values. Use globs for lists of files."
        )
    try:
        loader = _Loader(text)
        return loader.get_single_data(), loader.lines
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        problem = f"the character {chr(error.character)!r} is not allowed."
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line  # type: ignore[union-attr]
        problem = shortened(" ".join(filter(None, (error.context, error.problem))), 250) + "."
        if not isinstance(error, _Refusal):
            clues = problem + "".join(text.splitlines()[max(0, line - 1) : line + 1])
            problem += " " + _cure(clues)
    raise InputError(f"{source}, line {line + 1}: {problem}")


def _cure(clues: str) -> str:
    for clue, cure in _CURES.items():
        if clue in clues:
            return cure
    return _USUAL_CURE
