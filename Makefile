PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# Their requirements would replace the headless OpenCV with one that needs a desktop's libraries.
WITHOUT_REQUIREMENTS := mediapipe==1.5.0 trackers==2.6.1

.PHONY: install install-gpu install-label demo test test-slow test-all lint docs lock

install: .venv/installed

.venv/installed: requirements.lock setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable . --config-settings editable_mode=compat
	$(BIN)/python -m pip install --quiet --no-deps $(WITHOUT_REQUIREMENTS)
	touch $@

install-gpu install-label: install-%: install
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[$*]' \
		--config-settings editable_mode=compat

demo: install
	$(BIN)/python train.py --config retinanet.yaml

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m docs.generate

# Needs uv. It overlooks that backports.strenum 1.3 refuses Python 3.11, which pip does not.
lock:
	echo 'backports.strenum<1.3' | uv pip compile setup.py --constraint - \
		--extra dev --extra onnx --extra track --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
