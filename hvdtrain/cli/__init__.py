"""The command line.

Each command is a module with `add_arguments` and `run`, and its docstring is its help text. `run` imports what it
needs, so that `--help` does not wait for torch. Training is the command that has no word.
"""

import argparse
import atexit
import difflib
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from hvdtrain import __version__
from hvdtrain.cli import (
    check,
    compare,
    distill,
    doctor,
    evaluate,
    import_model,
    info,
    init,
    install_horovod,
    lammps,
    report,
    requeue,
    select,
    train,
)
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.reporting.console import start_logging
from hvdtrain.runtime.errors import ExplainedError, InputError, show

_COMMANDS = {
    "init": init,
    "check": check,
    "evaluate": evaluate,
    "info": info,
    "report": report,
    "compare": compare,
    "select": select,
    "distill": distill,
    "lammps": lammps,
    "import": import_model,
    "install-horovod": install_horovod,
    "doctor": doctor,
    "requeue": requeue,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for Å in an ASCII locale
    atexit.register(gc.freeze)  # or Python spends half a second on torch's objects before it exits
    words = list(sys.argv[1:] if argv is None else argv)
    if not words:
        _training_parser().print_help(sys.stderr)
        return InputError.exit_status
    if words[0] in _COMMANDS:
        command = _COMMANDS[words[0]]
        parser = argparse.ArgumentParser(f"hvdtrain {words[0]}", description=command.__doc__)
        command.add_arguments(parser)
        arguments = parser.parse_intermixed_args(words[1:])
    else:
        command = train
        arguments = _training_parser().parse_intermixed_args(words)
    start_logging(keep_stdout_clear=getattr(arguments, "json", False))
    return _run(command, arguments)


def _run(command: ModuleType, arguments: argparse.Namespace) -> int:
    """Run a command, and turn the failures that can be explained into a message and an exit status."""
    try:
        if command is train:
            _refuse_misspelt_command(arguments.config)
        return command.run(arguments)
    except BrokenPipeError:  # as in `hvdtrain check config.yaml --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if is_one_of_several():
            from hvdtrain.distributed.failures import end_rank

            end_rank(error)
        if not isinstance(error, ExplainedError | KeyboardInterrupt):
            raise
        show(str(error) or "interrupted.")
        return getattr(error, "exit_status", 1)


def _training_parser() -> argparse.ArgumentParser:
    """Return the parser of `hvdtrain CONFIG`, whose help also lists the other commands."""
    other_commands = "\n".join(f"  hvdtrain {name:16} {module.__doc__}" for name, module in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "hvdtrain",
        description=train.__doc__,
        epilog=f"other commands:\n{other_commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hvdtrain {__version__}")
    train.add_arguments(parser)
    return parser


def _refuse_misspelt_command(word: str) -> None:
    """Refuse a word that was taken for a config file, but was probably meant as a command."""
    if Path(word).exists() or Path(word).suffix:
        return
    if word == "train":
        raise InputError("Training needs no command word: run `hvdtrain CONFIG`.")
    suggestions = difflib.get_close_matches(word, _COMMANDS, n=1)
    if suggestions:
        raise InputError(f"{word} is neither a config file nor a command. Did you mean `hvdtrain {suggestions[0]}`?")
