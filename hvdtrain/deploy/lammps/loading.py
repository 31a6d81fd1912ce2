"""Finding LAMMPS's shared library, and making it loadable. Imports neither NumPy nor torch."""

import ctypes
import ctypes.util
import os
import shutil
import sys
from pathlib import Path

from hvdtrain.runtime.errors import InputError

_CURE = "Install it (`apt install liblammps0`, or conda-forge's lammps), or pass --library."
# Python and torch load the system's copies of these. Conda's are newer, and serve both.
_RUNTIMES = ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1", "libcrypto.so.3", "libssl.so.3")


def find_library() -> str | None:
    """Return the library in Python's environment, beside `lmp`, or on the system's path, or None."""
    prefixes = [Path(sys.prefix)]
    executable = shutil.which("lmp")
    if executable:
        prefixes.append(Path(executable).resolve().parents[1])
    for prefix in prefixes:
        libraries = sorted(prefix.glob("lib*/liblammps.so*"))
        if libraries:
            return str(libraries[0])
    return ctypes.util.find_library("lammps")


def restart_with_runtimes_of(library: str | None) -> None:
    """If the library is of a conda environment other than Python's, start this command again with its runtimes.

    A process holds one library of each name, and it is too late to choose: importing hashlib loads OpenSSL.
    """
    library = library or find_library()
    if library is None:
        return
    folder = Path(library).resolve().parent
    if not (folder.parent / "conda-meta").is_dir() or folder.parent == Path(sys.base_prefix).resolve():
        return
    runtimes = "".join(f"{folder / name}:" for name in _RUNTIMES if (folder / name).exists())
    preloaded = os.environ.get("LD_PRELOAD", "")
    if preloaded.startswith(runtimes):
        os.environ["LD_PRELOAD"] = preloaded.removeprefix(runtimes)  # they are not meant for `shell` or a compiler
    else:
        environment = os.environ | {"LD_PRELOAD": runtimes + preloaded}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def load_library(library: str | None) -> ctypes.CDLL:
    """Load that library, or the one that is found, and refuse one that is too old."""
    library = library or find_library()
    if library is None:
        raise InputError(f"LAMMPS's shared library was not found. {_CURE}")
    try:
        loaded = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InputError(f"Cannot load LAMMPS from {library} ({error}). {_CURE}") from None
    if not hasattr(loaded, "lammps_fix_external_set_virial_global"):
        raise InputError(f"{library} is no LAMMPS of 29 Sep 2021 or later. {_CURE}")
    return loaded
