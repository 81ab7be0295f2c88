# Each target builds the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
OLMO_VENV ?= .venv-olmo
BIN = $(VENV)/bin

.PHONY: demo test test-quick lint test-env

demo: $(VENV)/.core
	$(BIN)/factcurve demo

# The models are tiny, so two processes of one thread are quicker than one of many.
test: test-env
	OMP_NUM_THREADS=1 FACTCURVE_OLMO_PYTHON=$(abspath $(OLMO_VENV))/bin/python \
		$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-env: $(VENV)/.dev $(OLMO_VENV)/.ready

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# After .core, since DeepSpeed's installer looks for torch. The other trainers come without their own requirements,
# whose caps would hold transformers back for all the other tests; `dev` lists the ones that they import.
$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q --no-deps "ai2-olmo-core>=3.0,<4" cached-path "megatron-core>=0.16,<0.17" "trl>=1.20,<2"
	touch $@

# ai2-olmo needs NumPy 1, so the tests that compare with it run it in an environment of its own.
$(OLMO_VENV)/.ready: tests/olmo-requirements.txt constraints.txt
	test -x $(OLMO_VENV)/bin/pip || $(PYTHON) -m venv $(OLMO_VENV)
	$(OLMO_VENV)/bin/pip install -q -c constraints.txt -r tests/olmo-requirements.txt
	touch $@
