PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install demo test benchmark clean

install: $(VENV)/installed

# gensim has wheels up to Python 3.13, and DGL's last working release up to 3.11. Tests that need them skip elsewhere.
$(VENV)/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e ".[dev]"
	$(PIP) --only-binary gensim -e ".[deepwalk]" || echo "Going on without gensim: deepwalk is unavailable"
	$(PIP) -e ".[dgl]" || echo "Going on without DGL: sage, cheb and mpnn are unavailable"
	touch $@

demo: install
	$(BIN)/influence demo --out runs/demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & mypy=$$!; $(BIN)/pytest -q -n 2 --dist loadfile; status=$$?; wait $$mypy && exit $$status

benchmark: install
	$(PIP) -e ".[benchmark]"
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA))

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis
