PYTHON ?= python3
VENV ?= .venv
# The version that CI tests. The package itself admits any torch from 2.6.
TORCH ?= torch==2.13.0
# The dry run needs torch's CUDA build, which takes 5 GB, so it has an environment of its own.
DRY_VENV ?= .venv-dry-run
DRY_TORCH ?= torch==2.14.1
DRY_TESTS ?= gpu and not exhaustive
# So do the oldest versions. Some of them have no wheels for a Python after 3.11.
OLDEST_VENV ?= .venv-oldest

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
# Freed memory stays on the heap, so that benchmarks do not time page faults.
KEEP_HEAP := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

.PHONY: demo serve test test-slow test-oldest lint bench bench-models demo-tables demo-precisions \
	gpu-check gpu-check-rehearsal gpu-dry-run dry-run-counts sanitize wheel-check

demo: $(VENV)/.installed
	@echo "Loading PyTorch..."
	@$(BIN)/lown demo

serve: $(VENV)/.serve
	$(BIN)/lown serve --model demo

PYTEST := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q -n 2 --dist worksteal
test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

# The tests interpret Triton, which accepts more than it compiles, so the kernels are compiled too.
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pytest -q tests/kernels tests/decoding tests/test_apply.py tests/conformance
	$(OLDEST_VENV)/bin/python -m tests.kernels.compile_for sm_90 others > /dev/null
	$(OLDEST_VENV)/bin/python -m tests.kernels.compile_for sm_90 eight-bit > /dev/null

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(KEEP_HEAP) $(BIN)/python -m lown_kernels.bench

bench-models: $(VENV)/.dev
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.pruning
	$(BIN)/python -m benchmarks.scaling

TABLE_ROWS := baseline baseline,steps=T/2 baseline,steps=T/4 baseline,steps=1 \
	lown lown,accept=all random lown,parallel=factor:1 lown,cache=prefix lown,fast baseline,fast \
	lown,prune=redvtp:0.5 lown,prune=zoo:0.33
FIGURE_ROWS := baseline baseline,steps=T/4 baseline,steps=1 lown lown,accept=all lown,fast \
	baseline,fast lown,prune=redvtp:0.5
EVALUATE := $(BIN)/lown evaluate --model demo --seed 0
demo-tables: $(VENV)/.installed
	mkdir -p reports && rm -f reports/demo.jsonl
	$(EVALUATE) --limit 300 $(addprefix --policy ,$(TABLE_ROWS)) \
		--output reports/demo.jsonl --report reports/demo.html
	$(EVALUATE) --limit 300 $(addprefix --policy ,$(FIGURE_ROWS)) \
		--output reports/demo.jsonl --figure docs/demo.svg > /dev/null

PRECISIONS := --dtype=float32 --dtype=bfloat16 --quantize=w8a8 --quantize=int8 --quantize=int4
demo-precisions: $(VENV)/.quantize
	for precision in $(PRECISIONS); do \
		echo $$precision; \
		$(EVALUATE) --limit 100 --demo-task captions --policy baseline --policy lown $$precision || exit; \
	done

# Uses PYTHON's own torch, Triton and build tools, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(REPORT),--report $(REPORT)) $(GPU_CHECK_FLAGS)

# The same stages with no GPU, to see that each runs to its end. No figure means anything.
gpu-check-rehearsal: $(DRY_VENV)/.installed
	PATH="$(abspath $(DRY_VENV))/bin:$$PATH" tests/dry_run/run $(DRY_VENV)/bin/python \
		-m benchmarks.gpu_check --rehearse --report reports/rehearsal.md $(GPU_CHECK_FLAGS)

gpu-dry-run: $(DRY_VENV)/.installed
	tests/dry_run/run $(DRY_VENV)/bin/python -m pytest -q -n 2 --dist worksteal -m "$(DRY_TESTS)"

dry-run-counts: $(DRY_VENV)/.installed
	tests/dry_run/run $(DRY_VENV)/bin/python -m benchmarks.launches
	tests/dry_run/run $(DRY_VENV)/bin/python -m benchmarks.memory
	DRY_CUDA_GB=23 tests/dry_run/run $(DRY_VENV)/bin/python -m benchmarks.endurance

# Needs GCC. Leak checks are off, since Python itself frees little at exit. Some tests ask for more
# memory than exists, and expect torch's own error.
sanitize: $(VENV)/.dev
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r lown lown_kernels support tests pyproject.toml build/sanitize
	PATH="$(abspath $(BIN)):$$PATH" LOWN_SANITIZE=ON $(BIN)/python setup.py -q build_ext --build-lib build/sanitize
	ldd build/sanitize/lown_kernels/_C.*.so | grep libasan
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q -s -k "not triton and not reference" \
		tests/kernels/test_kv_views.py tests/kernels/test_prediction.py \
		tests/kernels/test_sampling_filters.py \
		tests/kernels/test_selection.py tests/kernels/test_quantization.py \
		tests/kernels/test_constrained.py tests/engine/test_caches.py tests/engine/test_arena.py

# From the source distribution to a wheel, run away from the checkout.
wheel-check: $(VENV)/.dev
	rm -rf build/wheel && $(BIN)/python -m build --outdir build/wheel > /dev/null
	$(PIP) install -q --no-deps --target build/wheel/site build/wheel/*.whl
	cd build/wheel/site && $(abspath $(BIN))/python -m lown generate --model demo --device cpu --backend cpp

$(VENV)/.installed: pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	@echo "Installing PyTorch and building lown in $(VENV). The first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.serve: $(VENV)/.installed
	$(PIP) install -q -e ".[serve]"
	touch $@

$(VENV)/.quantize: $(VENV)/.installed
	$(PIP) install -q -e ".[quantize]"
	touch $@

# lmms-eval asks for torchvision and dozens more that a local task never imports; the dev extra
# lists those that it does.
$(VENV)/.dev: $(VENV)/.installed
	$(PIP) install -q -e ".[dev]"
	$(PIP) install -q --no-deps lmms-eval==0.7.3
	touch $@

$(DRY_VENV)/.installed: pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	test -x $(DRY_VENV)/bin/python || $(PYTHON) -m venv $(DRY_VENV)
	$(DRY_VENV)/bin/python -m pip install -q "$(DRY_TORCH)" pytest pytest-xdist pytest-benchmark \
		"setuptools>=77" cmake ninja pybind11 -e ".[video,quantize]"
	touch $@

# Each dependency is pinned at the floor that pyproject.toml gives it.
$(OLDEST_VENV)/.installed: pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	test -x $(OLDEST_VENV)/bin/python || $(PYTHON) -m venv $(OLDEST_VENV)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > $(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/python -m pip install -q -r $(OLDEST_VENV)/floors.txt pytest -e .
	touch $@
