# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
CUDA_EXTRA = cuda$(shell nvidia-smi | grep --quiet 'CUDA Version: 12' && echo 12)
EXTRAS = examples$(if $(shell command -v nvidia-smi),$(shell echo ,$(CUDA_EXTRA)))
native_files = $(shell find $1 -name '*.h' -o -name '*.cc' -o -name '*.cu')
NATIVE := $(call native_files,ffi)

.PHONY: run generate test test-thorough test-quick test-long test-sanitized test-sweep lint bench docs pins
.PHONY: test-examples test-released test-install test-cpu-only test-extras test-xla-gpu

run: $(VENV)/.package
	$(BIN)/python examples/quickstart.py

generate: $(VENV)/.package
	$(BIN)/python examples/generate.py $(ARGS)

test: $(VENV)/.package $(VENV)/.test
	$(PYTEST) -m 'not long and not thorough' $(ARGS)

test-thorough: $(VENV)/.package $(VENV)/.test
	$(PYTEST) -m 'not long and thorough' $(ARGS)

test-quick: $(VENV)/.package $(VENV)/.quick
	$(PYTEST) @tests/quick.txt $(ARGS)

test-long: $(VENV)/.package $(VENV)/.test
	$(BIN)/python -m pytest -m long $(ARGS)

test-sanitized: $(VENV)/.package $(VENV)/.test
	tests/sanitized.sh $(BIN)/python $(ARGS)

test-sweep: $(VENV)/.package $(VENV)/.test
	$(BIN)/python -m pytest -m long tests/interpreter/test_sweep.py $(ARGS)

test-examples: $(VENV)/.package
	tests/fresh/examples.sh $(BIN)/python

test-released: $(VENV)/.package $(VENV)/.quick
	tests/fresh/released.sh $(BIN)/python

# These install the last commit into environments of their own. The newest jax needs Python 3.12.
test-install:
	tests/fresh/install.sh $(PYTHON)

test-cpu-only:
	tests/fresh/cpu_only.sh $(PYTHON)

test-extras:
	tests/fresh/extras.sh $(PYTHON)

test-xla-gpu:
	tests/fresh/xla_gpu.sh $(PYTHON) $(ARGS)

lint: $(VENV)/.package $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(call native_files,tests)

bench: $(VENV)/.package $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.package $(VENV)/.docs
	$(BIN)/python -m mkdocs build

pins: $(VENV)/.package
	$(BIN)/python tests/support/public_api.py > tests/public_api.txt

# Build tools live in the environment, so that a rebuild compiles only what changed.
$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	$(BIN)/python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); \
	  print(*p['build-system']['requires'], *p['tool']['scikit-build']['build']['requires'], \
	  sep='\n')" > $(VENV)/tools.txt
	$(PIP) cmake ninja --requirement $(VENV)/tools.txt
	touch $@

$(VENV)/.package: $(VENV)/.tools CMakeLists.txt $(wildcard ffi/*/*.cmake ffi/*/*.py) $(NATIVE)
	@echo "Compiling the kernels. The first build takes a few minutes."
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --editable '.[$(EXTRAS)]'
	touch $@

$(addprefix $(VENV)/.,quick test lint docs bench): $(VENV)/.%: $(VENV)/.tools
	$(PIP) --group $*
	touch $@

$(VENV)/.test: $(VENV)/.packers
$(VENV)/.packers: $(VENV)/.tools
	$(PIP) --no-deps --upgrade --target $(VENV)/packers --group packers
	touch $@
