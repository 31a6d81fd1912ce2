"""Compiling and caching the C kernels, and the fallback when that fails."""

import logging
import subprocess
import sys

import pytest

from hvdtrain.kernels.c import build
from hvdtrain.kernels.c import kernels as c_kernels
from hvdtrain.kernels.choosing import select_kernels
from hvdtrain.runtime.errors import InputError
from tests.kernel_cases import DOUBLE, TINY, coefficients_of

ANSWER = "int answer(void) { return 42; }"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def use_compiler(script, tmp_path, monkeypatch):
    path = tmp_path / "compiler.sh"
    path.write_text(script)
    monkeypatch.setenv("CC", f"sh {path}")


def start_loader():
    code = f"from hvdtrain.kernels.c.build import load_library; print(load_library({ANSWER!r}).answer())"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def test_racing_processes_compile_once(empty_cache, tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    use_compiler(f'sleep 0.5; cc "$@" && echo built >> {calls}', tmp_path, monkeypatch)
    loaders = [start_loader() for _ in range(4)]
    assert [loader.communicate(timeout=60)[0] for loader in loaders] == ["42\n"] * 4
    assert calls.read_text() == "built\n"


def test_a_damaged_library_is_rebuilt(empty_cache):
    assert start_loader().communicate(timeout=60)[0] == "42\n"
    (library,) = empty_cache.glob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert start_loader().communicate(timeout=60)[0] == "42\n"


def test_each_source_and_processor_gets_its_own_library(empty_cache, monkeypatch):
    assert build.load_library(ANSWER).answer() == 42
    assert build.load_library(ANSWER.replace("42", "43")).answer() == 43
    monkeypatch.setattr(build, "cpu_type", lambda: "another processor")
    build.load_library(ANSWER)
    assert len(list(empty_cache.glob("*.so"))) == 3


def test_a_cached_library_needs_no_compiler(empty_cache, tmp_path, monkeypatch):
    use_compiler('cc "$@"', tmp_path, monkeypatch)
    build.load_library(ANSWER)
    use_compiler("exit 1", tmp_path, monkeypatch)
    assert build.load_library(ANSWER).answer() == 42


def test_a_compiler_without_openmp_gives_kernels_that_say_so(empty_cache, tmp_path, monkeypatch):
    use_compiler('case " $* " in *" -fopenmp "*) exit 1;; esac; cc "$@"', tmp_path, monkeypatch)
    assert "on one thread" in select_kernels("fused", TINY, coefficients_of(TINY), DOUBLE)[1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no compiler", "cannot be run. Install gcc or clang"),
        ("failing compiler", "error: out of luck"),
        ("wrong results", "energies differ from plain torch"),
        ("unusable cache", "Set HVDTRAIN_CACHE"),
        ("other device", "on meta. Set `kernels: torch`"),
    ],
)
def test_the_fallback_is_announced_or_refused(fault, message, empty_cache, tmp_path, monkeypatch, caplog):
    if fault == "no compiler":
        monkeypatch.setenv("CC", str(tmp_path / "missing"))
    elif fault == "failing compiler":
        use_compiler("echo 'error: out of luck' >&2; exit 1", tmp_path, monkeypatch)
    elif fault == "wrong results":
        source = c_kernels.library_source
        monkeypatch.setattr(c_kernels, "library_source", lambda *a: source(*a).replace("(1 + expo", "(2 + expo"))
    elif fault == "unusable cache":
        empty_cache.parent.write_text("a file in the folder's place")
    arguments = TINY, coefficients_of(TINY), DOUBLE.to("meta" if fault == "other device" else "cpu")

    with caplog.at_level(logging.WARNING):
        assert select_kernels("torch", *arguments) == (None, "plain torch")
        assert not caplog.records
        kernels, description = select_kernels("auto", *arguments)
    assert kernels is None and description.startswith("plain torch")
    (warning,) = caplog.messages
    assert message in warning
    with pytest.raises(InputError, match=message):
        select_kernels("fused", *arguments)
