PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs wheel

demo: .venv/installed
	$(BIN)/pgf fit --config cubic

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# The built wheel must work away from the checkout. Its environment borrows the dependencies, and nothing else.
wheel: .venv/installed
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch" build' EXIT && \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$scratch" . && \
	$(PYTHON) -m venv "$$scratch/env" && "$$scratch/env/bin/pip" install --quiet --no-deps "$$scratch"/*.whl && \
	site='import site; print(site.getsitepackages()[0])' && \
	$(BIN)/python -c "$$site" > "$$("$$scratch/env/bin/python" -c "$$site")/dependencies.pth" && \
	cd "$$scratch" && env/bin/pgf fit --config cubic --model.subspace outputs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed
