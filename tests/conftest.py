import contextlib
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

import hvdtrain
from tests import samples

ROOT = Path(__file__).parents[1]
# These fixtures need a cluster, LAMMPS or MACE's environment, or start ranks that take long.
SLOW_FIXTURES = {"slurm", "lammps", "outcome", "serial", "mace_python", "split", "three_ranks", "two_gpus"}


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """A private cache that keeps its kernels, this Python's commands first on the path, and one thread."""
    root = tmp_path_factory.getbasetemp()
    cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    cache.mkdir(exist_ok=True)
    kernels = Path(os.environ.get("HVDTRAIN_TEST_CACHE", ROOT / "build/test-cache")).absolute() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # another worker was first
        (cache / "kernels").symlink_to(kernels)
    torch.set_num_threads(1)  # since tests run side by side
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDTRAIN_CACHE", str(cache))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        logging.getLogger("hvdtrain").setLevel(logging.INFO)
        yield


@pytest.fixture(scope="session")
def sample_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    samples.write_all(folder)
    return folder


@pytest.fixture(scope="session")
def unbroken(sample_data, tmp_path_factory):
    """The folder of `samples.config`'s run on one process."""
    return hvdtrain.train(samples.config(sample_data, tmp_path_factory.mktemp("unbroken"))).model.parent


@pytest.fixture
def mace_python():
    """The Python of the second environment, which has mace-torch and so e3nn 0.4.4."""
    if not (ROOT / ".venv-mace/ready").exists():
        pytest.skip("needs mace-torch: run `make peers`")
    return ROOT / ".venv-mace/bin/python"


@pytest.fixture
def real_data():
    if not os.environ.get("HVDTRAIN_DATA"):
        pytest.skip("HVDTRAIN_DATA does not name the folder of real data")
    return Path(os.environ["HVDTRAIN_DATA"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that uses a slow fixture is left to `make test-all`."""
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.full)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs everything but a GPU, so any other skip there is a mistake."""
    report = yield
    if report.skipped and os.environ.get("HVDTRAIN_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped although HVDTRAIN_NO_SKIPS is set: {report.longrepr}"
    return report
