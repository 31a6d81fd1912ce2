PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint setup

demo: setup
	rm -rf demo
	.venv/bin/hvdtrain init demo
	cd demo && horovodrun --gloo -np 2 hvdtrain config.yaml output="$$PWD/run"

test: setup
	.venv/bin/pytest $(ARGS)

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	.venv/bin/hvdtrain install-horovod
	touch $@
