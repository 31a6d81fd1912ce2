"""Building the plugin against the headers of one version of LAMMPS. Imports neither NumPy nor torch."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from hvdtrain.runtime.errors import ExplainedError, InputError, show
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically

_SOURCES = Path(__file__).with_name("cpp")
_LOADER = "hvdtrainplugin.so"  # LAMMPS_PLUGIN_PATH finds the names that end like this
_FLAGS = ["-std=c++17", "-O2", "-fPIC"]


def pypi_folder() -> Path | None:
    """Return the folder of PyPI's LAMMPS in this Python, if it has that. Other builds' modules have no headers."""
    spec = importlib.util.find_spec("lammps")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    return folder if (folder / "include/lammps/pair.h").exists() else None


def source_digest() -> str:
    """Return what tells this hvdtrain's plugin from that of another version."""
    return _digest(sorted(_SOURCES.iterdir()))


def plugin_path(headers: Path | None = None) -> Path:
    """Return the plugin for these headers, or for those of PyPI's LAMMPS. It is built if it is not in the cache."""
    headers = _checked_headers(headers)
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    version = _version(headers)
    facts = [source_digest(), _digest(sorted(headers.glob("*.h"))), version, compiler, sys.executable]
    key = hashlib.sha256(repr([*facts, platform.machine(), platform.libc_ver()]).encode()).hexdigest()
    loader = cache_folder("lammps") / key[:16] / _LOADER
    if not loader.exists():
        with explained_write(loader):
            loader.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(loader.with_name("lock")):
            if not loader.exists():  # another rank may have built it while this one waited
                _build(loader, headers, version, compiler)
    return loader


def plugin_folder() -> str:
    """The entry point through which PyPI's `lmp` finds the plugin. That must also start for other potentials."""
    try:
        return str(plugin_path().parent)
    except ExplainedError as error:
        show(f"there is no `pair_style hvdtrain`. {error}")
        return str(cache_folder("lammps"))


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _checked_headers(headers: Path | None) -> Path:
    if headers is None:
        folder = pypi_folder()
        if folder is None:
            raise InputError(
                'The pair style needs the headers of LAMMPS. Run `pip install "hvdtrain[lammps]"`, or give the folder '
                "`src` of your LAMMPS's source code with --headers."
            )
        return folder / "include/lammps"
    if not (headers / "pair.h").exists():
        raise InputError(f"{headers} has no pair.h. Give --headers the folder `src` of your LAMMPS's source code.")
    return headers.resolve()


def _version(headers: Path) -> int:
    """Return the date of the headers' LAMMPS, as in 20250722. PyPI's has it in another file than the source code."""
    places = [
        (headers / "version.h", r'LAMMPS_VERSION "(\d+ \w{3} \d{4})', "%d %b %Y"),
        (headers / "../../pkgconfig/liblammps.pc", r"Version: (\d{4}\.\d+\.\d+)", "%Y.%m.%d"),
    ]
    for file, pattern, form in places:
        match = re.search(pattern, file.read_text()) if file.exists() else None
        if match:
            return int(datetime.strptime(match[1], form).strftime("%Y%m%d"))
    raise InputError(f"{headers} has no version.h. Give --headers the folder `src` of your LAMMPS's source code.")


def _build(loader: Path, headers: Path, version: int, compiler: list[str]) -> None:
    print(f"hvdtrain: building the pair style for LAMMPS of {version}.", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as name:
        scratch = Path(name)
        python = "".join(f"\\{byte:03o}" for byte in os.fsencode(sys.executable))
        constants = {"BUILT_FOR_VERSION": version, "SOURCE_DIGEST": f'"{source_digest()}"', "PYTHON": f'"{python}"'}
        (scratch / "build.h").write_text("".join(f"#define {key} {value}\n" for key, value in constants.items()))
        # One unit, since most of the time goes into LAMMPS's headers.
        sources = [file for file in sorted(_SOURCES.glob("*.cpp")) if file.name != "loader.cpp"]
        (scratch / "pair.cpp").write_text("".join(f'#include "{file.name}"\n' for file in sources))
        command = [*compiler, "-shared", f"-I{scratch}", f"-I{_SOURCES}", f"-I{headers}"]
        command.append(f"-fmacro-prefix-map={_SOURCES}/=")  # LAMMPS quotes the file's name in each error
        # The loader comes last, since it marks the build as complete.
        libraries = {loader.with_name("pair.so"): scratch / "pair.cpp", loader: _SOURCES / "loader.cpp"}
        for library, source in libraries.items():
            _compile([*command, str(source), "-o", str(scratch / "built.so"), "-ldl"], headers)
            write_atomically(library, (scratch / "built.so").read_bytes())


def _compile(command: list[str], headers: Path) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        raise ExplainedError(f"The C++ compiler `{command[0]}` cannot be run. Install g++, or set CXX.") from None
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise ExplainedError(
            f"The pair style does not compile against {headers} ({errors[0] if errors else result.stderr}). It needs a "
            "compiler for C++17, and is made for LAMMPS of 22 Jul 2025."
        )
