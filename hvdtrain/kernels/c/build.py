"""Compiling C source once for each machine type, however many processes ask at the same time."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, write_atomically

# Enough freedom to fuse and vectorise, without -ffast-math, which would hide a NaN.
_MATH_FLAGS = ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
_COMMON_FLAGS = ["-O2", "-shared", "-fPIC", "-fopenmp-simd", *_MATH_FLAGS]
_CPU_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "cpu", "isa")


def load_library(source: str) -> ctypes.CDLL:
    """Return the library of some C source. One that is already cached needs neither a compiler nor write access."""
    compiler = os.environ.get("CC", "").strip() or "cc"
    key = hashlib.sha256(repr((source, compiler, _flag_choices(), cpu_type())).encode()).hexdigest()
    path = cache_folder("kernels") / f"{key[:32]}.so"
    try:
        if not _is_intact(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_intact(path):  # another process may have built it while this one waited
                    library = _compile(source, compiler)
                    write_atomically(path, library)
                    write_atomically(path.with_suffix(".sha256"), _checksum(library))
        return ctypes.CDLL(str(path))
    except (OSError, ExplainedError) as error:
        cause = error.__context__ if isinstance(error, ExplainedError) else error
        raise KernelsUnavailable(
            f"They cannot be written to or loaded from {path.parent} ({cause}). Set HVDTRAIN_CACHE to a "
            "folder that is writable, has free space and is not mounted noexec."
        ) from None


def cpu_type() -> str:
    """Return a description of the processor, since different nodes often share a home folder and so a cache."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        first_core = [f"cpu: {platform.processor()}"]
    facts = [line for line in first_core if line.partition(":")[0].strip() in _CPU_FIELDS]
    return "\n".join([sys.platform, platform.machine(), *platform.libc_ver(), *facts])


def _flag_choices() -> list[list[str]]:
    """Return the sets of compiler flags to try, the best first."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    native = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    serial = [*_COMMON_FLAGS, *native]
    # On macOS a second OpenMP runtime beside torch's own aborts the process.
    return [serial] if sys.platform == "darwin" else [[*serial, "-fopenmp"], serial]


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _is_intact(path: Path) -> bool:
    """Return whether a library matches its checksum. Loading a truncated one would kill the process."""
    try:
        return _checksum(path.read_bytes()) == path.with_suffix(".sha256").read_bytes()
    except FileNotFoundError:
        return False


def _compile(source: str, compiler: str) -> bytes:
    """Return the library that the first working set of flags gives."""
    cure = "Install gcc or clang, or set CC to one of them."
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as folder:
        source_path = Path(folder, "kernels.c")
        library_path = Path(folder, "kernels.so")
        source_path.write_text(source)
        for flags in _flag_choices():
            try:
                command = [*shlex.split(compiler), *flags, str(source_path), "-o", str(library_path), "-lm"]
                result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            except (OSError, ValueError):
                raise KernelsUnavailable(f"The C compiler `{compiler}` cannot be run. {cure}") from None
            if result.returncode == 0 and library_path.exists():
                return library_path.read_bytes()
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    detail = errors[0] if errors else f"exit status {result.returncode}"
    raise KernelsUnavailable(f"The C compiler `{compiler}` did not build them ({detail}). {cure}")
