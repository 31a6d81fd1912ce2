"""Following an input's `include`, `jump`, `label`, `next` and `if`, so that LAMMPS gets one command at a time.

LAMMPS still evaluates every variable and condition.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.deploy.lammps.library import Lammps
from hvdtrain.deploy.lammps.refusals import SCREENED
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.text import read_text

_ANSWER, _JUMP = "hvdtrain_answer", "hvdtrain_jump"  # LAMMPS variables
_MOST_OPEN_FILES = 16  # as in LAMMPS
_QUOTED = r'''""".*?"""|"[^"]*"|'[^']*\''''
# The commands whose arguments are read here or by the driver. Others go to LAMMPS as they were written.
_EXPANDED = ("include", "jump", "label", "next", "if", "run", "partition", *SCREENED)


@dataclass(frozen=True)
class Command:
    """One command for LAMMPS: its text, its words without quotes, and the file that it is in."""

    text: str
    words: list[str]
    file: Path


class _File:
    """An input file's commands, with continued lines joined, and how far they have been read."""

    def __init__(self, path: Path) -> None:
        try:
            text = re.sub(r"&[ \t]*\n", "", read_text(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        self.path = path
        self._lines = re.findall(r'(?s)(?:""".*?"""|[^\n])+', text)
        self.rewind()

    def rewind(self) -> None:
        self.rest: Iterator[str] = iter(self._lines)


class Script:
    """The commands in the order in which they run. Each must be executed before the next is asked for."""

    def __init__(self, lammps: Lammps, path: Path) -> None:
        self._lammps = lammps
        self._files = [_File(path)]  # the innermost `include` is last
        self._sought_label: str | None = None
        self._loop_has_ended = False

    def __iter__(self) -> Iterator[Command]:
        while (line := next(self._files[-1].rest, None)) is not None:
            yield from self._follow(line)
        if self._sought_label is not None:
            raise InputError(f"{self._files[-1].path} has no `label {self._sought_label}` to jump to. Add it.")

    def _follow(self, line: str) -> Iterator[Command]:
        """Yield the commands that one line leads to."""
        line = re.sub(rf"(?s)({_QUOTED})|#.*", r"\1", line)
        words = _words(line)
        if self._sought_label is not None:
            if words == ["label", self._sought_label]:
                self._sought_label = None
            return
        if words and (words[0] in _EXPANDED or "$" in words[0]):
            line = re.sub(rf"""(?s)({_QUOTED})|[^"']+""", lambda part: part[1] or self._expand(part[0]), line)
            words = _words(line)
        path = self._files[-1].path
        match words:
            case [] | ["label", _]:
                pass
            case ["include", name]:
                yield from self._include(Path(self._expand(name)))
            case ["jump", name, *label] if len(label) <= 1:
                self._jump(name, *label)
            case ["if", _, "then", _, *_]:
                for command in self._chosen_branch(words):
                    yield from self._follow(command)
            case ["include" | "jump" | "if", *_]:
                raise InputError(f"{path}: `{line.strip()}` is malformed. See `{words[0]}` in LAMMPS's manual.")
            case ["next", variable, *_]:
                yield Command(line, words, path)
                self._loop_has_ended |= not self._lammps.has("variable", variable)
            case ["run", *arguments] if "every" in arguments:
                yield Command(re.sub(r"""(?<=["'])\s*jump\s+([^\s"']+)""", _noting_jump, line), words, path)
                target = self._noted_jump()
                if target:
                    self._jump(*target[:2])
            case _:
                yield Command(line, words, path)

    def _include(self, path: Path) -> Iterator[Command]:
        if len(self._files) == _MOST_OPEN_FILES:
            raise InputError(f"{path} is included {_MOST_OPEN_FILES} files deep. Check whether it includes itself.")
        self._files.append(_File(path))
        yield from self
        self._files.pop()

    def _jump(self, name: str, label: str | None = None) -> None:
        if self._loop_has_ended:
            self._loop_has_ended = False
            return
        if name == "SELF":
            self._files[-1].rewind()
        else:
            self._files[-1] = _File(Path(name))
        self._sought_label = label

    def _noted_jump(self) -> list[str]:
        """Return the file and label of a jump that LAMMPS noted within `run ... every`, or nothing."""
        words = []
        while self._lammps.has("variable", _JUMP):
            words.append(self._lammps.variable(_JUMP))
            self._lammps.execute(f"next {_JUMP}")
        return words

    def _chosen_branch(self, words: list[str]) -> list[str]:
        """Return the commands of the first branch of an `if` whose condition holds."""
        starts = [0, *(place for place, word in enumerate(words) if word in ("elif", "else"))]
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            match words[start:end]:
                case ["if", condition, "then", *commands] | ["elif", condition, *commands] if self._holds(condition):
                    return commands
                case ["else", *commands]:
                    return commands
        return []

    def _holds(self, condition: str) -> bool:
        answers = [f'"variable {_ANSWER} string {answer}"' for answer in ("yes", "no")]
        self._lammps.execute(f'if """ {condition} """ then {answers[0]} else {answers[1]}')
        return self._lammps.variable(_ANSWER) == "yes"

    def _expand(self, text: str) -> str:
        """Return the text with its variables replaced by LAMMPS."""
        if "$" not in text:
            return text
        self._lammps.execute(f'variable {_ANSWER} string "<{text} >"')  # the brackets keep spaces from being trimmed
        return self._lammps.variable(_ANSWER)[1:-2]


def inner_commands(words: list[str]) -> Iterator[list[str]]:
    """Yield the words of the commands that LAMMPS may run by itself as part of this one, at any depth."""
    match words:
        case ["run", *arguments] if "every" in arguments:
            commands = [_words(text) for text in arguments[arguments.index("every") + 2 :]]
        case ["if", _, "then", *branches]:
            conditions = {place + 1 for place, word in enumerate(branches) if word == "elif"}
            commands = [_words(text) for place, text in enumerate(branches) if place not in conditions]
        case ["partition", _, _, *command]:
            commands = [command]
        case _:
            commands = []
    for command in filter(None, commands):
        yield command
        yield from inner_commands(command)


def _noting_jump(jump: re.Match[str]) -> str:
    """Return a command that only notes a jump. Within `run ... every`, LAMMPS has no file open in which to jump."""
    names_a_file = jump[1] == "SELF" or "$" in jump[1] or Path(jump[1]).is_file()  # or else it is text to print
    return f"variable {_JUMP} index {jump[1]}" if names_a_file else jump[0]


def _words(line: str) -> list[str]:
    """Split a line into words as LAMMPS does, and remove their quotes."""
    words = re.findall(rf"(?s)({_QUOTED})|(\S+)", line)
    return [plain or (quoted[3:-3] if quoted.startswith('"""') else quoted[1:-1]) for quoted, plain in words]
