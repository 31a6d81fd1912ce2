"""Runs every example of the manual, and follows its links.

A page's blocks run in order, in a folder of synthetic data with the names that the page uses. A block whose first line
is a comment with a file's name is saved as that file. Bash runs the shell blocks, and hands each command to `Reader`,
which runs it in this process or, if a test cannot run it, checks what it names.
"""

import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
import pytest
import yaml
from ase import units

from hvdtrain import cli
from hvdtrain.config.loading import load_config
from hvdtrain.data.example import copper_gold_frames
from tests import dft_samples, harness, lammps_tools, samples, trainers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FOUNDATION_MODEL = "checkpoint_sevennet_0.pth"
TINY_MODEL = [f"model.{key}={json.dumps(value)}" for key, value in samples.TINY_MODEL.items()]
SHORT_RUN = ["training.epochs=1", "training.budget=null", "device=cpu"]

# Patterns in Python and LAMMPS blocks, and what makes them end sooner.
SHORTER = {
    r"range\(1000\)": "range(2)",
    r"\.run\(\d+\)": ".run(2)",
    r"\.run\(fmax=": ".run(steps=10, fmax=",
    r"(?m)^run \d+$": "run 2",
    r'"training\.epochs=\d+"': ", ".join(map(repr, SHORT_RUN + TINY_MODEL)),
}

# With no PATH, bash finds no command, and asks the test for each one's exit status.
ASK_THE_TEST = r"""
set -e
PATH=/nonexistent
command_not_found_handle() { printf '%s\t' "$PWD" "$@"; echo; read -r status; return "$status"; }
"""


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        match = re.match(r"# (\w+\.\w+)\n", self.text)
        return match[1] if match else None


def blocks_of(page):
    blocks = [Block(*match) for match in FENCED_BLOCK.findall(page.read_text())]
    assert 2 * len(blocks) == len(re.findall(r"```|~~~", page.read_text())), f"{page.name} has a fence that is not read"
    return blocks


def shortened(code):
    for pattern, replacement in SHORTER.items():
        code = re.sub(pattern, replacement, code)
    return code


def quickening_overrides(arguments):
    """The overrides that give a run one epoch and, unless its network comes from elsewhere, a tiny one."""
    model = load_config(arguments[0], arguments[1:]).model
    if model.init_from or model.name != "nequip":
        return SHORT_RUN
    return SHORT_RUN + TINY_MODEL


class Reader:
    """Follows a page as its reader would, in the working directory."""

    def __init__(self, monkeypatch, starts_ranks=False, has_foundation_model=False):
        self._monkeypatch = monkeypatch
        self._starts_ranks = starts_ranks
        self._has_foundation_model = has_foundation_model
        self._namespace = {}
        self._examples_trained = 0
        self.lacking = set()
        self._printed = None  # by a command whose output does not depend on the data

    def follow(self, block):
        assert block.language in ("yaml", "python", "lammps", "sh", "console"), f"cannot run this block:\n{block.text}"
        if block.file_name:
            Path(block.file_name).write_text(shortened(block.text))
            if block.language == "yaml":
                load_config(block.file_name)
        elif block.language == "yaml":
            self._train_with(block.text)
        elif block.language == "python":
            self._execute(block.text)
        elif block.language == "sh":
            self._run_script(block.text)
        else:
            commands = re.findall(r"^\$ (.*)", block.text, re.MULTILINE)
            assert commands, f"nothing runs this block:\n{block.text}"
            self._printed = None
            self._run_script("\n".join(commands))
            if self._printed is not None:
                shown = set(block.text.splitlines()[1:]) - {"..."}
                assert shown <= {line.strip() for line in self._printed.splitlines()}

    def _train_with(self, text):
        """Train with a config, or with part of one."""
        self._examples_trained += 1
        name = f"example-{self._examples_trained}"
        keys = yaml.safe_load(text)
        rest = {"output": f"runs/{name}", "data": {"train": "train.xyz"}}
        missing = [f"{key}: {json.dumps(value)}\n" for key, value in rest.items() if key not in keys]
        Path(f"{name}.yaml").write_text(text + "".join(missing))
        self._hvdtrain(f"{name}.yaml")

    def _execute(self, code):
        used = [name for name in ("phonopy", "dftd3") if f"from {name}" in code]
        missing = {name for name in used if not importlib.util.find_spec(name)}
        self.lacking |= missing
        if not missing:
            exec(shortened(code), self._namespace)

    def _run_script(self, script):
        subprocess.run(["bash", "-n", "-c", script], check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["bash", "-c", ASK_THE_TEST + script], text=True, **pipes) as shell:
            for line in shell.stdout:
                folder, *words, _ = line.split("\t")
                with self._monkeypatch.context() as patch:
                    patch.chdir(folder)
                    self._run_command(*words)
                print(0, file=shell.stdin, flush=True)
        assert shell.returncode == 0, script

    def _run_command(self, program, *arguments):
        handlers = {
            "hvdtrain": self._hvdtrain,
            "lmp": self._lmp,
            "python": self._python,
            "pytest": self._pytest,
            "horovodrun": self._horovodrun,
            "srun": self._wrapped,
            "mpirun": self._wrapped,
            "torchrun": self._wrapped,
            "apptainer": self._container,
            "docker": self._container,
            "sbatch": self._sbatch,
            "make": self._make,
            "pip": self._pip,
            "nequip-train": self._with_strategy,
            "spktrain": self._with_strategy,
        }
        assert program in handlers, f"cannot run the command {program}"
        handlers[program](*arguments)

    def _hvdtrain(self, *arguments):
        command = arguments[0]
        if command.endswith(".yaml"):
            arguments = (*arguments, *quickening_overrides(arguments))
        elif command == "report":
            arguments = (*arguments, "--md-steps", "2")
        elif command == "distill":
            arguments = (*arguments, *SHORT_RUN, *TINY_MODEL, "--frames", "4")
        elif command == "lammps":
            if not self._has_lammps():
                return
            if "--headers" in arguments:  # any LAMMPS's stand in for those of the reader's
                arguments = (*arguments, "--headers", str(lammps_tools.PYPI_PACKAGES / "lammps/include/lammps"))
        elif command in ("install-horovod", "doctor") or (command == "import" and not self._has_foundation_model):
            with self._monkeypatch.context() as patch:  # only the arguments are checked
                patch.setattr(cli._COMMANDS[command], "run", lambda _: 0)
                assert cli.main(arguments) == 0
            return
        assert cli.main(arguments) == 0, arguments

    def _has_lammps(self):
        if not (lammps_tools.PYPI / "ready").exists():
            self.lacking.add("LAMMPS")
            return False
        lammps_tools.use_pypis_lammps(self._monkeypatch)
        return True

    def _lmp(self, *arguments):
        if self._has_lammps():
            harness.Job(None, lammps_tools.PYPI / "bin/lmp", *arguments).finish()

    def _python(self, *arguments):
        if arguments[0] != "-m":
            if "import lightning" in Path(arguments[0]).read_text():
                harness.require("lightning")
            runpy.run_path(arguments[0], run_name="__main__")
            return
        module = importlib.util.find_spec(arguments[1])
        assert module, f"there is no module {arguments[1]}"
        if arguments[1] == "hvdtrain.kernels":  # the other modules take long, or change the repository
            self._printed = harness.python_job(None, *arguments[1:]).finish().stdout

    def _pytest(self, file):
        harness.python_job(None, "pytest", "-q", "-p", "no:cacheprovider", file).finish()

    def _horovodrun(self, option, ranks, program, *arguments):
        assert option == "-np"
        if self._starts_ranks and program == "python":  # other tests train with hvdtrain on several ranks
            harness.Job(int(ranks), program, *arguments).finish()
        else:
            self._run_command(program, *arguments)

    def _wrapped(self, *arguments):
        """Run in this process the hvdtrain command that a launcher or a container would start."""
        self._hvdtrain(*arguments[arguments.index("hvdtrain") + 1 :])

    def _container(self, command, *arguments):
        if command != "build":
            self._wrapped(*arguments)
        elif "-f" in arguments:
            dockerfile = (ROOT / arguments[arguments.index("-f") + 1]).read_text()
            for name in re.findall(r"--build-arg (\w+)=", " ".join(arguments)):
                assert f"ARG {name}" in dockerfile

    def _sbatch(self, script, *arguments):
        subprocess.run(["bash", "-n", ROOT / "slurm" / script], check=True)
        assert all(Path(argument).exists() for argument in arguments)

    def _make(self, target):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE), f"no target {target}"

    def _with_strategy(self, *arguments):
        """tests/test_other_trainers.py runs these packages, with this very override."""
        assert arguments[-1] == trainers.STRATEGY_OVERRIDE

    def _pip(self, *arguments):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        targets = [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
        assert arguments in [("install", target) for target in targets] and "hvdtrain" in project["scripts"]


def write_dft_output(folder):
    Path(folder).mkdir(parents=True)
    Path(folder, "OUTCAR").write_text(dft_samples.OUTCAR + dft_samples.outcar_step(1))


def write_synthetic_files():
    """The files that the pages name, with EMT's labels for Cu and Au, each with other frames."""
    names = ["train", "test", "a", "b", "frames", "new", "first", "extra", "teacher", "mptrj-sample", "boundary"]
    names += ["md/run", "pbe/run", "r2scan/run", "dft-2/run"]
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(exist_ok=True)
        samples.write(f"{name}.xyz", copper_gold_frames(24 if name == "train" else 8, seed))
    write_dft_output("relaxations/first")

    frames = copper_gold_frames(15, len(names))
    ase.io.write("cell.data", frames[0], format="lammps-data", specorder=["Cu", "Au"], masses=True)
    per_ev = units.mol / units.kcal
    energy, forces = frames[0].get_potential_energy() * per_ev, frames[0].get_forces() * per_ev
    np.savez("cluster.npz", R=[frames[0].positions], z=frames[0].numbers, E=[energy], F=[forces])
    for atoms in frames:
        atoms.numbers = np.where(atoms.numbers == 29, 13, 22)
        atoms.calc.atoms = atoms.copy()
    samples.write("TiAl_tutorial.xyz", frames)

    Path("config.yaml").write_text("output: runs/config\ndata: {train: train.xyz}\n")
    Path("in.lammps").write_text("units metal\nread_data cell.data\nfix md all nve\nrun 2\n")


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """A folder with the synthetic files and a trained run, whose model also stands in for a foundation model."""
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_synthetic_files()
        training = ["output=runs/first", "training.epochs=15", "training.batch_size=4", "device=cpu"]
        assert cli.main(["config.yaml", *training, *TINY_MODEL]) == 0
        shutil.copy("runs/first/model.safetensors", FOUNDATION_MODEL)
    return folder


@pytest.fixture
def scratch(readers_files, tmp_path, monkeypatch):
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a factory's folder is added to it
    # Bash would look for this path, and not hand it over.
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").write_text('#!/bin/bash\nprintf "%s\\t" "$PWD" python "$@"; echo; read -r _\n')
    Path(".venv/bin/python").chmod(0o755)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.full
def test_the_examples_of_a_page_run(page, scratch, monkeypatch):
    reader = Reader(monkeypatch, starts_ranks=page.name == "README.md")
    blocks = blocks_of(page)
    assert blocks
    for block in blocks:
        reader.follow(block)
    if reader.lacking:
        pytest.skip(f"all ran but what needs {' and '.join(sorted(reader.lacking))}")


@pytest.mark.parametrize(
    "block",
    [
        Block("", "anything\n"),
        Block("lammps", "units metal\n"),
        Block("sh", "frobnicate\n"),
        Block("sh", "make nothing\n"),
        Block("sh", "hvdtrain info nowhere\n"),
        Block("sh", ".venv/bin/python -m benchmarks.nothing\n"),
    ],
)
def test_a_wrong_or_unknown_example_fails(block, scratch, monkeypatch):
    with pytest.raises(AssertionError):
        Reader(monkeypatch).follow(block)


@pytest.mark.full
def test_the_foundation_model_is_fine_tuned_and_imported(scratch, monkeypatch):
    harness.require("sevenn")
    published = Path(importlib.util.find_spec("sevenn").origin).parent / "pretrained_potentials"
    shutil.copy(published / "SevenNet_0__11Jul2024" / FOUNDATION_MODEL, FOUNDATION_MODEL)
    reader = Reader(monkeypatch, has_foundation_model=True)
    for block in blocks_of(ROOT / "docs/fine-tuning.md"):
        if FOUNDATION_MODEL in block.text:
            reader.follow(block)
    assert Path("sevennet-0.safetensors").exists()
    assert harness.status(Path("runs/fine-tune"))["state"] == "finished"


@pytest.mark.full
def test_the_walkthrough_shows_what_check_prints_for_the_real_data(real_data, scratch, monkeypatch):
    shutil.copy(real_data / "materials/TiAl_tutorial.xyz", ".")
    split, config, check, *_ = blocks_of(ROOT / "docs/walkthrough.md")
    reader = Reader(monkeypatch)
    reader.follow(split)
    reader.follow(config)
    command, *shown = check.text.splitlines()
    job = harness.Job(None, *command.split()[1:]).finish()
    printed = {line.rstrip() for line in (job.stdout + job.stderr).splitlines()}
    assert set(shown) - printed == {"..."}


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_reachable(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_and_source_paths_of_a_page_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not is_reachable(link, page)] == []
    paths = re.findall(r"`((?:hvdtrain|tests|configs|slurm|examples)/[\w./-]*)`", prose_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_links_in_the_keys_descriptions_resolve():
    links = re.findall(r"\]\(([\w.-]*(?:\.md|#)[^)]*)\)", (ROOT / "hvdtrain/config/schema.py").read_text())
    assert links
    assert [link for link in links if not is_reachable(link, ROOT / "docs/config.md")] == []


def test_the_pages_that_the_source_mentions_exist():
    files = [ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in ("hvdtrain", "configs", "slurm", "examples", "benchmarks", "gpu_check", "docker", ".ci"):
        files += [path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc"]
    broken = []
    for file in files:
        mentions = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
        broken += [f"{file}: {page}" for page in mentions if not is_reachable(page, ROOT / "README.md")]
    assert broken == []
