PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo bytecode test test-slow check bench bench-gpu cluster

demo: .venv/installed
	@$(BIN)/jsnorm demo

# Tests start many processes, each of which would compile the sources under PYTHONDONTWRITEBYTECODE.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q -j 0 jsnorm api dashboard worker tests/support

test: bytecode
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

# Needs Redis, PostgreSQL, Chromium and docker-compose; without one, its tests are skipped.
test-slow: bytecode
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

BENCHMARKS ?= layers corruptions fidelity engine adaptation tasks inference large_dataset compare dashboard \
	interfaces load soak
bench: .venv/installed-dev
	@# A baseline. Its dependencies would bring a second OpenCV.
	@$(BIN)/pip install --quiet --no-deps imagecorruptions-imaug
	@for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; done; \
		[ -z "$$failed" ] || { echo "Failed:$$failed" >&2; exit 1; }

# Shortened: make bench-gpu GPU_OPTIONS="--epochs 3 --seeds 2 --plain-steps 100"
bench-gpu: .venv/installed-dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "make bench-gpu needs a CUDA GPU, and PyTorch finds none")'
	$(BIN)/pytest -m "not slow" --numprocesses 4 tests/kernels tests/layers tests/training tests/evaluation tests/adaptation tests/runs
	$(BIN)/python -m benchmarks.gpu $(GPU_OPTIONS)

cluster: .env
	@docker compose version >/dev/null 2>&1 || { echo "make cluster needs Docker with its Compose plugin" >&2; exit 1; }
	docker compose $(if $(GPU),--profile gpu) up --build --detach
	@echo "Open http://127.0.0.1:8000 and sign in with the JSNORM_TOKEN in .env"

.env:
	@umask 077; for name in JSNORM_TOKEN JSNORM_READ_TOKEN POSTGRES_PASSWORD REDIS_PASSWORD; do \
		echo "$$name=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"; done > $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "jsnorm needs Python 3.15 or newer: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev,s3,timm]"
	@touch $@ .venv/installed
