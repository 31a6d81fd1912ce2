"""Running this environment's pip."""

import shlex
import subprocess
import sys
from importlib import util

from hvdtrain.runtime.errors import ExplainedError


def pip_command() -> list[str]:
    """Return the command that starts pip, which is installed first if it is missing."""
    if util.find_spec("pip") is None:  # uv makes environments without it
        subprocess.run([sys.executable, "-m", "ensurepip"], capture_output=True)
    return [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def pip(*arguments: str) -> None:
    """Run pip quietly, and quote its errors if it fails."""
    result = subprocess.run([*pip_command(), *arguments], capture_output=True, text=True)
    if result.returncode:
        raise ExplainedError(f"`pip {shlex.join(arguments)}` failed:\n{result.stderr[-2000:]}")
