# Each target first makes the virtual environment, installs torch and builds the extension, as far as needed.
TORCH ?= 2.13.0
TORCHVISION ?= 0.28.0
VENV ?= .venv
PYTHON := $(VENV)/bin/python
PIP := $(PYTHON) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: build demo test programs expressions plans sweep-onednn sweep-shapes bench trainers lint format sanitize sanitize-kernels always

build: build/installed

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

# Two workers share the cores, so threads that wait must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -n 2 --dist worksteal

test: build $(VENV)/extras-test
	$(PYTEST) $(ARGS)

programs: build $(VENV)/extras-test
	PROGRAMS=10000 $(PYTEST) -q test/semantics/test_random_programs.py $(ARGS)

expressions: build $(VENV)/extras-test
	EXPRESSIONS=5000 $(PYTEST) -q test/semantics/test_expressions.py $(ARGS)

plans: build $(VENV)/extras-test
	PLANS=2000 $(PYTEST) -q test/kernels/test_plans.py test/kernels/test_contract.py test/kernels/test_fp32_precision.py $(ARGS)

sweep-onednn: build
	$(PYTHON) test/support/sweep_onednn.py 20000

sweep-shapes: build
	$(PYTHON) benchmarks/shapes.py $(ARGS)

bench: build
	$(PYTHON) benchmarks/steps.py $(ARGS)

# Without their own requirements, which would replace torch; the extra has those that the jobs need.
trainers: build $(VENV)/extras-test $(VENV)/extras-trainers
	$(PIP) --no-deps torchvision==$(TORCHVISION) diffusers==0.43.0 ultralytics==8.4.190 ultralytics-thop==2.2.3
	$(PYTHON) benchmarks/trainers.py $(ARGS)

lint: $(VENV)/extras-lint $(VENV)/extras-test
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(NATIVE) benchmarks/*.cpp

format: $(VENV)/extras-lint
	ruff format .
	clang-format -i $(NATIVE) benchmarks/*.cpp

# Python itself is not instrumented, so the sanitizer's runtime has to be preloaded.
SANITIZED := LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONSAFEPATH=1

SANITIZED_TESTS := kernels pointwise attention plans contract fp32_precision random_programs expressions tiers convolution layout conversion \
	aliasing gradient_hooks

# A second build, beside the ordinary one.
sanitize: $(VENV)/extras-test
	TORCH_MKLDNN_EXT_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all" \
		$(PYTHON) setup.py --quiet build --build-lib build/sanitize/lib build_ext --build-temp build/sanitize/objects
	$(SANITIZED) PYTHONPATH=$(abspath build/sanitize/lib) $(PYTEST) --capture=sys -k 'not opcheck and not kept_from' \
		$(wildcard $(SANITIZED_TESTS:%=test/*/test_%.py)) $(ARGS)

# The short run: only the portable tier and what allocates its memory are compiled again, with AddressSanitizer.
INSTRUMENTED := csrc/kernels/tier_portable csrc/runtime/parallel csrc/runtime/pool
JOINED := lazy mkldnn dispatch ops
UNITS := $(JOINED:%=build/units/%) $(basename $(filter-out $(JOINED:%=csrc/%/%) %.h,$(NATIVE)))
TORCH_FOLDER = $(wildcard $(VENV)/lib/python*/site-packages/torch)

build/asan/%.o: %.cpp $(NATIVE) | $(VENV)/torch-$(TORCH)
	@mkdir -p $(@D)
	$(CXX) -std=c++20 -O0 -g1 -fsanitize=address -fPIC -fopenmp -fvisibility=hidden -Wno-psabi -Icsrc \
		-isystem $(TORCH_FOLDER)/include -c $< -o $@

sanitize-kernels: build $(VENV)/extras-test $(INSTRUMENTED:%=build/asan/%.o)
	rm -rf build/asan/torch_mkldnn_ext && cp -r torch_mkldnn_ext build/asan/
	$(CXX) -shared -fopenmp -fsanitize=address $(INSTRUMENTED:%=build/asan/%.o) \
		$(patsubst %,build/objects/%.o,$(filter-out $(INSTRUMENTED),$(UNITS))) \
		-L$(TORCH_FOLDER)/lib -lc10 -ltorch -ltorch_cpu -o build/asan/torch_mkldnn_ext/_C.abi3.so
	$(SANITIZED) PYTHONPATH=$(abspath build/asan):test/support:test/kernels:test/semantics ATEN_CPU_CAPABILITY=default \
		$(PYTHON) test/support/sanitized_run.py

$(VENV)/torch-$(TORCH):
	python3 -m venv $(VENV)
	$(PIP) torch==$(TORCH) numpy ninja 'setuptools>=77'
	rm -f $(VENV)/torch-*
	touch $@

# The pin keeps pip from replacing torch.
$(VENV)/extras-%: $(VENV)/torch-$(TORCH) pyproject.toml constraints.txt
	$(PIP) torch==$(TORCH) $$($(PYTHON) -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'])")
	touch $@

# The extension is built in place, so it is rebuilt when any of these settings changes.
build/settings: always
	@mkdir -p build
	@echo '$(VENV) $(TORCH) $(TORCH_MKLDNN_EXT_CXXFLAGS)' | cmp -s - $@ || \
		echo '$(VENV) $(TORCH) $(TORCH_MKLDNN_EXT_CXXFLAGS)' > $@

build/installed: build/settings setup.py $(NATIVE) $(VENV)/extras-examples
	@echo "Compiling the extension, which takes a few minutes"
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@
