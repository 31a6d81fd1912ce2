"""Telling whether the code that turns files into a store has changed.

No number has to be raised by hand. That code is found by following the imports of the modules that parse and join,
and only its syntax counts: not its comments, docstrings, annotations or layout.
"""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import hvdtrain
from hvdtrain.data.reading.sources import Source
from hvdtrain.data.store import joining, parsing
from hvdtrain.targets import TARGETS

# Parsing imports these, but no stored number depends on their code. The settings' values are in a store's name.
_NO_PART_OF_PARSING = ("hvdtrain", "hvdtrain.config.schema", "hvdtrain.geometry.graph", "hvdtrain.runtime.files")
_WITHOUT_EFFECT = ("annotation", "returns", "type_comment")


def parser_versions(sources: Sequence[Source]) -> dict[str, Any]:
    """All that decides a store apart from its files and settings, under names fit for a message."""
    packages = {"vesin"}.union(*(source.packages for source in sources))
    versions: dict[str, Any] = {"hvdtrain's code for reading data": parser_code(), "the labels' table": repr(TARGETS)}
    for name in sorted(packages):
        installed = next(iter(metadata.distributions(name=name)), None)
        versions[f"the version of {name}"] = installed.version if installed else None
    return versions


@cache
def parser_code(package: Path = Path(hvdtrain.__file__).parent) -> str:
    """A digest of the parsing code in the folder `package`."""
    waiting = [parsing.__name__, joining.__name__]
    syntax: dict[str, str] = {}
    while waiting:
        module = waiting.pop()
        file = _file_of(module, package)
        if file is None or module in syntax or module in _NO_PART_OF_PARSING:
            continue
        tree = ast.parse(file.read_bytes())
        syntax[module] = _syntax(tree)
        waiting += _imports(tree, _module_of(file.parent, package))
    return hashlib.sha256(repr(sorted(syntax.items())).encode()).hexdigest()[:16]


def _file_of(module: str, package: Path) -> Path | None:
    """Return the source file of one of hvdtrain's modules, or None for any other name."""
    first, *rest = module.split(".")
    if first != hvdtrain.__name__:
        return None
    path = package.joinpath(*rest)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return file if file.is_file() else None


def _module_of(path: Path, package: Path) -> str:
    parts = path.relative_to(package).parts
    return ".".join([hvdtrain.__name__, *parts]).removesuffix(".py").removesuffix(".__init__")


def _imports(tree: ast.AST, parent: str) -> Iterator[str]:
    """The names that a module of the package `parent` imports. Not all of them are modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), parent)
            yield origin
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def _syntax(node: Any) -> str:
    """Return a node's syntax as `ast.dump` does, but without empty fields, which differ between versions of Python."""
    if isinstance(node, list):
        return ",".join(_syntax(item) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = []
    for name, value in ast.iter_fields(node):
        if name not in _WITHOUT_EFFECT and value is not None and value != []:
            fields.append(f"{name}=[{_syntax(value)}]")
    return f"{type(node).__name__}({' '.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
