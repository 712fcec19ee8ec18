# Each target first makes the virtual environment that it needs. `make test VENV=...` uses one of yours as it is.
PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2

export PATH := $(abspath $(VENV))/bin:$(PATH)
export GLOO_SOCKET_IFNAME ?= lo
export OMP_NUM_THREADS ?= 1

READY := $(if $(filter .venv,$(VENV)),.venv/ready)
FREE_PORT = $$(python -c "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1])")
# With fewer GPUs than ranks, the ranks run on the CPU.
CHOOSE_DEVICE = $$([ "$$(nvidia-smi -L 2>/dev/null | grep -c ^GPU)" -ge $(1) ] || echo CUDA_VISIBLE_DEVICES= DS_ACCELERATOR=cpu)
launch = env $(call CHOOSE_DEVICE,$(1)) deepspeed --num_gpus $(1) --no_local_rank --master_addr 127.0.0.1 --master_port $(FREE_PORT)
unit = $(call launch,$(1)) --module pytest -q

.PHONY: demo test lint bench fuzz soak gpu-check

demo: $(READY)
	@$(call launch,$(RANKS)) examples/demo.py $(if $(MODEL),--model $(MODEL))
	deepspeed-ext report out/demo/grads.jsonl --plot out/demo/report.png

test: $(READY)
	pytest -q -rs tests/kernels tests/standalone
	$(call unit,2) tests/unit
	$(call unit,3) tests/unit
	$(call unit,4) tests/unit

lint: $(READY)
	ruff check .
	ruff format --check .
	mypy

bench: $(READY)
	python -m benchmarks $(ONLY)

fuzz: $(READY)
	DRAWS=$(or $(DRAWS),500) $(call unit,$(RANKS)) tests/unit/test_differential.py

soak: $(READY)
	SOAK_STEPS=2000 $(call unit,2) --timeout 1800 tests/unit/test_memory.py

gpu-check: $(READY)
	deepspeed-ext doctor
	pytest -q -rs tests/kernels
	@gpus=$$(python -c "import torch; print(min(torch.cuda.device_count(), 2))"); \
	if [ $$gpus = 0 ]; then echo "No GPU: the training tests and the benchmarks were skipped."; else \
		$(call unit,$$gpus) tests/unit && python -m benchmarks --out out/bench-gpu; fi

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $$(grep -E '^(torch|setuptools|wheel|ninja|numpy)==' requirements.txt)
	.venv/bin/pip install --quiet --no-build-isolation --requirement requirements.txt --editable .
	touch $@
