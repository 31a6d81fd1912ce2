"""The command line. Each command is a module with `add_arguments` and `run`, which imports what it needs."""

import argparse
import atexit
import difflib
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from hvdtrain import __version__
from hvdtrain.cli import (
    check,
    compare,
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
    "lammps": lammps,
    "import": import_model,
    "install-horovod": install_horovod,
    "doctor": doctor,
    "requeue": requeue,
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for Å in an ASCII locale
    atexit.register(gc.freeze)  # or Python spends half a second on torch's objects before it exits
    words = list(sys.argv[1:] if argv is None else argv)
    command = _COMMANDS.get(words[0], train) if words else train
    parser = _main_parser() if command is train else argparse.ArgumentParser(f"hvdtrain {words.pop(0)}")
    parser.description = command.__doc__
    command.add_arguments(parser)
    if command is train and not words:
        parser.print_help(sys.stderr)
        return InputError.exit_status
    arguments = parser.parse_intermixed_args(words)
    start_logging(keep_stdout_clear=getattr(arguments, "json", False))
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


def _main_parser() -> argparse.ArgumentParser:
    others = "\n".join(f"  hvdtrain {name:16} {module.__doc__}" for name, module in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "hvdtrain", epilog=f"other commands:\n{others}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"hvdtrain {__version__}")
    return parser


def _refuse_misspelt_command(word: str) -> None:
    if Path(word).exists() or Path(word).suffix:
        return
    if word == "train":
        raise InputError("Training needs no command word: run `hvdtrain CONFIG`.")
    if close := difflib.get_close_matches(word, _COMMANDS, n=1):
        raise InputError(f"{word} is neither a config file nor a command. Did you mean `hvdtrain {close[0]}`?")
