"""YAML read as people mean it, with the line of every key.

PyYAML follows YAML 1.1, in which 1e-3 is text, 12:00:00 is 43200, the element No is False and a repeated
key silently wins. This loader types plain values by the rules of YAML 1.2.
"""

import re
from typing import Any, ClassVar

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
    "": "Check the indentation, brackets and quotes, and that a space follows each colon.",
}


class _Refusal(yaml.MarkedYAMLError):
    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[KeyPath, int] = {}
        self._path: list[str] = []
        self._values = self._deepest = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # values and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values, deepest, level = self.peek_event(), self._values, self._deepest, len(self._path)
        if getattr(event, "tag", None) not in (None, f"{_TAG}str"):
            raise _Refusal(f"the tag {shortened(event.tag)} is not supported. Write the plain value", event.start_mark)
        size, levels = int(index is not None), 0  # a key has no index
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            size, levels = self._extents.get(self.anchors[event.anchor], (MAX_VALUES, 0))  # or it holds itself
        self._values, self._deepest = values + size, level + levels
        if self._values > MAX_VALUES:
            problem = (
                f"with aliases expanded, a config may hold {MAX_VALUES:,} values. Use globs for long lists of files"
            )
            raise _Refusal(problem, event.start_mark)
        if self._deepest > MAX_DEPTH:
            raise _Refusal(f"nested deeper than {MAX_DEPTH} levels", event.start_mark)
        self._path.append(str(getattr(index, "value", index)))
        if isinstance(index, yaml.Node):
            self._note_key(index)
        node: Any = super().compose_node(parent, index)
        self._path.pop()
        self._extents.setdefault(node, (self._values - values, self._deepest - level))
        self._deepest = max(deepest, self._deepest)
        if isinstance(node, yaml.ScalarNode) and "\ufffd" in node.value:
            raise _Refusal("this is not UTF-8 text. Save the file as UTF-8", node.start_mark)
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value[:1] in ("“", "‘", "„"):
            raise _Refusal(f"{shortened(node.value)} has typographic quotes. Use straight ones", node.start_mark)
        return node

    def _note_key(self, key: yaml.Node) -> None:
        if not isinstance(key, yaml.ScalarNode):
            raise _Refusal("a key must be a plain name", key.start_mark)
        if key.value == "<<":
            return
        if first := self.lines.get(path := tuple(self._path[1:])):
            raise _Refusal(
                f"{shortened(key.value)} is already set on line {first}. Keep one of the two", key.start_mark
            )
        self.lines[path], key.tag = key.start_mark.line + 1, f"{_TAG}str"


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
        line, problem = text.count("\n", 0, error.position), f"the character {chr(error.character)!r} is not allowed."
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line  # type: ignore[union-attr]
        problem = shortened(" ".join(filter(None, (error.context, error.problem))), 250) + "."
        if not isinstance(error, _Refusal):
            clues = problem + "".join(text.splitlines()[max(0, line - 1) : line + 1])
            problem += " " + next(cure for clue, cure in _CURES.items() if clue in clues)
    raise InputError(f"{source}, line {line + 1}: {problem}")
