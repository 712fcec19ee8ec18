# Each target first makes the virtual environment that it needs. `make test VENV=...` uses one of yours as it is.
PYTHON ?= python3
VENV ?= $(if $(OFFLINE),.venv-offline,.venv)
RANKS ?= 2
# With OFFLINE=1 the environment is PYTHON's own, plus the wheels that `make wheels` has collected for that version.
WHEELS ?= wheels
WHEELS_PYTHON ?= 3.12
CUDA_TORCH ?= 2.11.0
# With the pinned one, these are `TESTED` in deepspeed_ext/compat/names.py. The last is the newest that we accept today.
DEEPSPEED ?= 0.19.6 0.19.9 0.20.3 newest
STACKS := llamafactory swift axolotl openrlhf
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13

export PATH := $(abspath $(VENV))/bin:$(PATH)
export GLOO_SOCKET_IFNAME ?= lo
export OMP_NUM_THREADS ?= 1

READY := $(addsuffix /ready,$(filter .venv .venv-offline,$(VENV)))
PYTHON_SCRIPTS := scripts/gpu-check scripts/launch scripts/link-cuda
ONE_PROCESS := tests/local tests/kernels tests/standalone
ON_DEVICE := tests/simulated $(patsubst %,tests/unit/test_%.py,differential reading writing_and_hooks probe recovery)
ON_DEVICE += tests/unit/test_schedule.py tests/unit/test_host_waits.py
QUICK_ON_DEVICE := $(patsubst %,tests/unit/test_%.py,own_ways reading_alone weights_on_use grads_on_use)
# BRIEF=1, as in CI, leaves out the tests that are marked as long, four ranks, and offload on the simulated device.
SLOW := -m "slow$(if $(BRIEF), and not long)"
ANY := $(if $(BRIEF),-m "not long")
unit = scripts/launch $(1) --module pytest -q

# The tests build DeepSpeed's ops without optimization, so they keep their builds apart from everyone else's. They also
# start Python hundreds of times, which needs its bytecode kept.
BUILT := $(CURDIR)/out/built/$(notdir $(VENV))
TESTS := test test-slow-ranks test-slow-programs test-simulated test-deepspeed test-stacks test-architectures fuzz soak
$(TESTS): export CXX = $(CURDIR)/scripts/quick-g++
$(TESTS): export HEADER_CACHE = $(BUILT)/headers
$(TESTS): export PYTHONDONTWRITEBYTECODE =
$(TESTS): export TORCH_EXTENSIONS_DIR = $(BUILT)

.PHONY: demo test test-slow test-slow-ranks test-slow-programs test-simulated test-all
.PHONY: test-deepspeed test-versions test-stacks test-architectures lint bench fuzz soak gpu-check wheels link-cuda

demo: $(READY)
	scripts/launch --share $(RANKS) examples/demo.py $(if $(MODEL),--model $(MODEL))
	deepspeed-ext report out/demo/grads.jsonl --plot out/demo/report.png
	nvidia-smi >/dev/null 2>&1 || PYTHONPATH=tests scripts/launch $(RANKS) --module simulated \
		examples/demo.py --steps 5 --records out/demo/simulated.jsonl

test: $(READY)
	python -m pytest -q -rs -m "not slow" $(ONE_PROCESS)
	$(call unit,2) -m "not slow" tests/unit

test-slow: test-slow-ranks test-slow-programs

test-slow-programs: $(READY)
	python -m pytest -q -rs $(SLOW) $(ONE_PROCESS)

test-slow-ranks: $(READY)
	$(call unit,1) $(ANY) tests/unit
	$(call unit,2) $(SLOW) tests/unit
	$(call unit,3) $(ANY) tests/unit
	$(if $(BRIEF),,$(call unit,4) tests/unit)

# The code path of GPUs and NCCL, on the simulated device.
test-simulated: $(READY)
	$(call unit,1) -p simulated $(ON_DEVICE)
	$(call unit,2) -p simulated $(ANY) $(ON_DEVICE)
	$(call unit,2) -p simulated -m "not slow" $(QUICK_ON_DEVICE)
ifndef BRIEF
	$(call unit,2) -p simulated -k offload $(addprefix --ignore=,$(ON_DEVICE) $(QUICK_ON_DEVICE)) -m "not slow" tests/unit
	$(call unit,2) -p simulated -k "(every_loop and z3) or (examples and development) or (twins and fp16)" \
		$(patsubst %,tests/unit/test_%.py,lightning docs nvme_offload)
endif

test-all: test test-slow test-simulated

# Other releases of DeepSpeed, each laid over the pinned one.
test-deepspeed: $(READY) $(DEEPSPEED:%=out/deepspeed-%/ready)
	for release in $(DEEPSPEED); do \
		PYTHONPATH=$(CURDIR)/out/deepspeed-$$release TORCH_EXTENSIONS_DIR=$(BUILT)/deepspeed-$$release \
			DRAWS=$(or $(DRAWS),8) $(call unit,2) -m "not slow" $(or $(ONLY:%=tests/unit/%),tests/unit) || exit; \
	done

# The quick suite at both ends of the ranges in pyproject.toml.
test-versions: .venv-oldest/ready .venv-newest/ready
	for venv in $(^D); do $(MAKE) test VENV=$$venv || exit; done

# Four fine-tuning stacks, each in an environment of its own. It downloads a tokenizer.
test-stacks: $(READY) out/deepspeed-0.19.6/ready $(STACKS:%=out/stacks/%/ready)
	python -m pytest -q tests/stacks

# Every architecture of transformers at a tiny size, and then two real checkpoints, which it downloads.
test-architectures: $(READY)
	python tests/architectures/sweep.py $(ONLY)
	$(if $(ONLY),,$(call unit,2) -s tests/architectures/test_pretrained.py)

lint: $(READY)
	ruff check . $(PYTHON_SCRIPTS)
	ruff format --check . $(PYTHON_SCRIPTS)
	mypy

bench: $(READY)
	python -m benchmarks $(ONLY)

fuzz: $(READY)
	DRAWS=$(or $(DRAWS),500) $(call unit,$(RANKS)) tests/unit/test_differential.py

soak: $(READY)
	SOAK_STEPS=2000 $(call unit,2) --timeout 1800 tests/unit/test_memory.py

gpu-check: $(if $(OFFLINE),,$(READY))
	$(if $(OFFLINE),$(abspath $(shell command -v $(PYTHON))),python) scripts/gpu-check $(ONLY) $(if $(GLOO),--gloo) $(if $(OUT),--out=$(OUT)) \
		$(if $(OFFLINE),--offline=$(WHEELS)) $(if $(SECONDS),--seconds=$(SECONDS))

wheels: $(READY)
	scripts/collect-wheels $(WHEELS) $(WHEELS_PYTHON)

link-cuda: .venv-cuda-$(CUDA_TORCH)/ready
	PYTHONPATH=. $(<D)/bin/python scripts/link-cuda

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $$(grep -E '^(torch|setuptools|wheel|ninja|numpy)==' requirements.txt)
	.venv/bin/pip install --quiet --no-build-isolation --requirement requirements.txt --editable .
	touch $@

.venv-offline/ready: pyproject.toml $(wildcard $(WHEELS)/*.whl)
	scripts/offline-venv $(PYTHON) $(@D) $(WHEELS)
	touch $@

.venv-cuda-%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==$* ninja numpy
	touch $@

.venv-oldest/ready: pyproject.toml
	scripts/unpinned-venv $(OLDEST_PYTHON) $(@D) torch==2.10.0 deepspeed==0.19.6

.venv-newest/ready: pyproject.toml
	scripts/unpinned-venv $(NEWEST_PYTHON) $(@D) torch deepspeed

out/stacks/%/ready: tests/stacks/%.txt | $(READY)
	scripts/stack-venv $* $(@D)
	touch $@

out/deepspeed-%/ready: | $(READY)
	pip install --quiet --no-deps --no-build-isolation --no-compile --upgrade --target $(@D) deepspeed==$*
	touch $@

out/deepspeed-newest/ready: ALWAYS | $(READY)
	rm -rf $(@D)
	pip install --quiet --no-deps --no-build-isolation --no-compile --target $(@D) \
		"$$(grep -o 'deepspeed>=[^"]*' pyproject.toml)"
	touch $@

.PHONY: ALWAYS
