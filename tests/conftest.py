import contextlib
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from tests import lammps_tools, samples

ROOT = Path(__file__).parents[1]
# These fixtures need a cluster, LAMMPS or MACE's environment, or start ranks that take long.
SLOW_FIXTURES = {"slurm", "lammps", "pypi", "mace_python", "split", "three_ranks", "two_gpus"}


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """A private cache that keeps what is compiled, this Python's commands first on the path, and one thread."""
    root = tmp_path_factory.getbasetemp()
    cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    cache.mkdir(exist_ok=True)
    for compiled in ("kernels", "lammps"):
        kept = Path(os.environ.get("HVDTRAIN_TEST_CACHE", ROOT / "build/test-cache")).absolute() / compiled
        kept.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # another worker was first
            (cache / compiled).symlink_to(kept)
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


@pytest.fixture(scope="session")
def emt_model(tmp_path_factory):
    """A model of Cu and Au that was trained on EMT, so that dynamics are stable."""
    folder = tmp_path_factory.mktemp("emt")
    data = {"train": samples.write(folder / "a.xyz", copper_gold_frames(60, 0)), "validation": 0, "test": []}
    return hvdtrain.train(samples.config("", folder / "run", data=data, training={"epochs": 15})).model


@pytest.fixture(scope="module")
def pypi():
    with pytest.MonkeyPatch.context() as patch:
        lammps_tools.use_pypis_lammps(patch)
        yield lammps_tools.Lammps("pypi")


@pytest.fixture(scope="module", params=["pypi", "conda"])
def lammps(request, pypi):
    return pypi if request.param == "pypi" else lammps_tools.Lammps("conda")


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
