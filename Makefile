# Every target works from a fresh clone, and installs what it needs into .venv.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo gpu || echo cpu)
# Test processes. Two engines would not fit on one GPU.
JOBS ?= $(if $(filter gpu,$(DEVICE)),0,2)

BIN := .venv/bin
# The release that the CPU tests run on. A range would fetch the newest, with gigabytes of CUDA libraries.
CPU_TORCH := torch==2.13.0

.PHONY: help serve test lint e2e soak pairs clients generate libraries
.NOTPARALLEL:

help:
	@echo 'make serve     serve a small chat model (MODEL, PORT, DEVICE=cpu|gpu, ARGS for tandem serve)'
	@echo 'make test      lint, check types and run the tests (JOBS, ARGS for pytest)'
	@echo 'make e2e       the same, then the tests on a Kubernetes cluster'
	@echo 'make soak      send 10,000 requests under random faults (ARGS: --requests, --seed)'
	@echo 'make pairs     serve with each pair of features, and compare the answers'
	@echo 'make clients   run guidellm, lm-eval and schemathesis against a live service'
	@echo 'make generate  write the CRDs, manifests and reference from the schema'

serve: libraries .venv/installed-$(DEVICE)
	exec $(BIN)/tandem serve --prefill 1 --decode 1 --port $(PORT) $(ARGS) -- '$(subst ','\'',$(MODEL))'

test: libraries lint
	$(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: test
	e2e/run.sh

soak: libraries .venv/installed-test
	$(BIN)/python engine/tests/soak.py $(ARGS)

pairs: libraries .venv/installed-test
	$(BIN)/pytest engine/tests/every_pair.py $(ARGS)

# The clients have an environment of their own, which borrows torch and transformers from .venv.
clients: libraries .venv/installed-test
	$(BIN)/python -m venv .venv/clients
	echo $(CURDIR)/.venv/lib/python*/site-packages > "$$(echo .venv/clients/lib/python*/site-packages)/base.pth"
	.venv/clients/bin/pip install $(CPU_TORCH) accelerate guidellm==0.8.1 'lm-eval[api]==0.4.13' schemathesis==4.32.5
	$(BIN)/pytest engine/tests/real_clients.py $(ARGS)

generate: .venv/installed-test
	$(BIN)/python -m tandem_operator.generate

# Mooncake links to these, even for TCP. Root gets them installed; anyone else is told how.
LIBRARIES := libibverbs.so.1 libnuma.so.1 libcurl.so.4$(if $(filter gpu,$(DEVICE)), libmlx5.so.1)
PACKAGES := libibverbs1 libnuma1 libcurl4$(if $(filter gpu,$(DEVICE)), ibverbs-providers)
libraries:
	@$(PYTHON) -c 'import ctypes, sys; list(map(ctypes.CDLL, sys.argv[1:]))' $(LIBRARIES) 2>/dev/null && exit; \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get -q update && apt-get -q install -y --no-upgrade --no-install-recommends $(PACKAGES); \
	else \
	  echo 'Mooncake needs system libraries. On Debian or Ubuntu, run:' >&2; \
	  echo '  sudo apt-get install $(PACKAGES)' >&2; exit 1; \
	fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tandem needs Python 3.11: set PYTHON")'
	$(PYTHON) -m venv .venv

# The two builds of Mooncake own the same files, so one has to go before the other comes.
define leave
if [ -e .venv/installed-$(1) ]; then $(BIN)/pip uninstall -y torch $(2) && rm -f .venv/installed-*; fi
endef

.venv/installed-cpu: pyproject.toml | $(BIN)/pip
	@$(call leave,gpu,mooncake-transfer-engine-cuda13)
	$(BIN)/pip install $(CPU_TORCH) -e '.[cpu]'
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	@$(call leave,gpu,mooncake-transfer-engine-cuda13)
	$(BIN)/pip install $(CPU_TORCH) -e '.[cpu,operator,test]'
	touch .venv/installed-cpu $@

.venv/installed-gpu: pyproject.toml | $(BIN)/pip
	@$(call leave,cpu,mooncake-transfer-engine-non-cuda)
	$(BIN)/pip install -e '.[gpu]'
	touch $@
