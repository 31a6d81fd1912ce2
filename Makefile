PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-all lint setup peers lammps

# The demo trains on DFT frames of acetylacetone. It downloads them unless HVDTRAIN_DATA has them.
HVDTRAIN_DATA ?= ../shared/data
DEMO_SOURCE ?= https://raw.githubusercontent.com/davkovacs/BOTNet-datasets/main/dataset_acac

demo: setup
	rm -rf demo
	mkdir demo
	for name in train_300K.xyz test_MD_300K.xyz test_MD_600K.xyz; do \
		if [ -f "$(HVDTRAIN_DATA)/acac/$$name" ]; then cp "$(HVDTRAIN_DATA)/acac/$$name" demo; \
		else curl --fail --silent --show-error --output "demo/$$name" "$(DEMO_SOURCE)/$$name" || exit; fi; \
	done
	cd demo && horovodrun --gloo -np 2 hvdtrain ../configs/molecule.yaml output="$$PWD/run" training.budget=1m

PYTEST = env -u PYTHONDONTWRITEBYTECODE .venv/bin/pytest --numprocesses auto --dist loadfile

test: setup
	$(PYTEST) -m "not full" $(ARGS)

# Adds the tests that are slow, or that need SLURM, Spark, Triton or the peer packages.
test-all: setup
	$(PYTEST) $(ARGS)

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/deptry --no-ansi hvdtrain

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	.venv/bin/hvdtrain install-horovod
	touch $@

# What the examples and the comparisons need. Without it, their tests skip.
OLD_PEERS = .venv-nequip-0.14/ready .venv-sevenn-0.11/ready .venv-sevenn-0.12/ready
TRAINERS = .venv-nequip-0.6.2/ready .venv-schnetpack-2.2.0/ready

peers: .venv-mace/ready $(OLD_PEERS) $(TRAINERS)

# mace-torch pins another e3nn than nequip does. Its environment holds the difference and borrows the rest.
.venv-mace/ready: .venv/ready
	.venv/bin/pip install --quiet -c constraints.txt cclib dftd3 dpdata nequip pandas phonopy pyarrow pyspark sevenn \
		tblite tensorboard torch-ema torch-geometric triton wandb
	test -d .venv-mace || .venv/bin/python -m venv .venv-mace
	.venv/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-mace/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	.venv-mace/bin/pip install --quiet --no-warn-conflicts mace-torch==0.3.17
	touch $@

# Each of these environments holds one release of a package, with the e3nn of its time, and borrows the rest.
# The old peers wrote the published models, and the trainers run on hvdtrain.
$(OLD_PEERS): PACKAGES = $(subst -,==,$*).0 e3nn==0.5.6
.venv-nequip-0.6.2/ready: PACKAGES = nequip==0.6.2 e3nn==0.5.6 numpy==2.3.5
# SchNetPack asks for Python 3.12, and runs unchanged on 3.11.
.venv-schnetpack-2.2.0/ready: PACKAGES = --ignore-requires-python schnetpack==2.2.0 colorlog dirsync fasteners \
	hydra-colorlog markdown-it-py petname progressbar2 python-utils rich tensorboardX

$(OLD_PEERS) $(TRAINERS): .venv-%/ready: .venv-mace/ready
	rm -rf $(@D)
	.venv/bin/python -m venv --without-pip $(@D)
	site="$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')" && \
	.venv/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$site/borrowed.pth" && \
	.venv/bin/pip install --quiet --no-deps --target "$$site" $(PACKAGES)
	touch $@

# PyPI's LAMMPS with MPICH, and conda-forge's with Open MPI. Without them, their tests skip.
# The first is kept out of .venv, where its `mpirun` would hide the system's.
lammps: .venv-lammps-pypi/ready .venv-lammps-conda/ready

.venv-lammps-pypi/ready: .venv/ready
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-warn-script-location --prefix $(@D) -c constraints.txt 'lammps[mpi]'
	touch $@

.venv-lammps-conda/ready:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge 'lammps=2025.07.22=cpu*openmpi*'
	touch $@

# docs/install.md explains these two. Neither needs `setup`.
.PHONY: gpu-bundle gpu-check

gpu-bundle:
	$(PYTHON) -m pip install --quiet --upgrade --target build/gpu-bundle-tools 'uv>=0.10'
	PYTHONPATH=build/gpu-bundle-tools $(PYTHON) scripts/gpu_bundle.py collect \
		$(TARGET_PYTHON:%=--python %) $(TARGET_MACHINE:%=--machine %)

# The script reads PYTHON, PART, DEVICE, OUT and PART_SECONDS from the environment, where make puts them.
gpu-check:
	@bash scripts/gpu_check.sh
