# The Python that .venv is made from (3.11 to 3.14).
PYTHON ?= python3
# Which build of vLLM to install: cpu, gpu, or auto (gpu if nvidia-smi lists one).
ENGINE ?= auto
# Test processes. Each runs one engine at a time, in about 3 GB.
JOBS ?= 2
BIN := .venv/bin
PYTEST = PATH="$(CURDIR)/.venv-tools/bin:$$PATH" $(BIN)/python -m pytest -n $(JOBS) --dist loadgroup

.PHONY: run test quick parity rehearse image-test lint bench soak check-vllm docs kernels lock setup venv

run: setup
	$(BIN)/python handler.py --test_input $(ARGS)

test: setup
	@$(PYTHON) -m builder.tools seaweedfs libfuse3
	$(PYTEST) $(ARGS)

quick: setup
	$(PYTEST) -m 'not engine' $(ARGS)

parity: setup
	$(BIN)/python -m pytest tests/parity -s $(ARGS)

rehearse: setup
	$(BIN)/python -m pytest tests/rehearsal $(ARGS)

image-test: setup
	@$(PYTHON) -m builder.tools buildah
	PATH="$(CURDIR)/.venv-tools/bin:$$PATH" $(BIN)/python -m pytest tests/image $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	@$(PYTHON) -m builder.tools seaweedfs
	PATH="$(CURDIR)/.venv-tools/bin:$$PATH" $(BIN)/python -m benchmarks.run $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

check-vllm: venv
	$(BIN)/python builder/check_vllm.py $(ARGS)

docs: setup
	$(BIN)/python -m builder.configuration_page
	$(BIN)/python -m builder.image_facts

kernels: setup
	$(BIN)/python -m testbed.rehearsal.common_kernels $(ARGS)

lock:
	$(PYTHON) -m builder.lock $(ARGS)

setup: venv
	@$(BIN)/python -m vllm_worker.vllm_facts.facts
	@$(BIN)/python -m vllm_worker.engine.prepare

venv:
	@$(PYTHON) -m builder.environment $(ENGINE)
