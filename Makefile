# Each target first makes the virtual environment, installs torch and builds the extension, as far as needed.
TORCH ?= 2.13.0
VENV ?= .venv
PYTHON := $(VENV)/bin/python
PIP := $(PYTHON) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: build demo test programs expressions plans sweep-onednn sweep-shapes sweep-operators bench trainers jobs lint format sanitize \
	sanitize-kernels check-clang test-torches test-arm wheel test-wheel

build: $(VENV)/editable
	$(PYTHON) csrc/build.py torch_mkldnn_ext

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

# Two workers share the cores, so threads that wait must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -n 2 --dist worksteal

test: build $(VENV)/extras-test
	$(PYTEST) $(ARGS)

programs: build $(VENV)/extras-test
	PROGRAMS=10000 $(PYTEST) -q test/semantics/test_random_programs.py $(ARGS)

expressions: build $(VENV)/extras-test
	EXPRESSIONS=5000 $(PYTEST) -q test/semantics/test_expressions.py test/semantics/test_readers.py $(ARGS)

plans: build $(VENV)/extras-test
	PLANS=2000 $(PYTEST) -q test/kernels/test_plans.py test/kernels/test_contract.py test/kernels/test_fp32_precision.py $(ARGS)

sweep-onednn: build
	$(PYTHON) test/support/sweep_onednn.py 20000

sweep-shapes: build
	$(PYTHON) benchmarks/shapes.py $(ARGS)

sweep-operators: build
	$(PYTHON) benchmarks/operators.py $(ARGS)

bench: build
	$(PYTHON) benchmarks/steps.py $(ARGS)

# torchvision's compiled operators need PyPI's own torch, a CUDA build of 5 GB.
trainers:
	$(MAKE) jobs TORCH=2.14.1 VENV=.venv-2.14

# These packages go without their own requirements. Ultralytics' would bring an OpenCV that needs a screen, and the
# others' would bring spaCy and clash with the pins.
jobs: build $(VENV)/extras-test $(VENV)/extras-trainers
	$(PIP) --no-deps ultralytics==8.4.190 ultralytics-thop==2.2.3
	$(PIP) --no-deps fastai==2.8.12 segmentation-models-pytorch==0.6.0
	$(PYTHON) benchmarks/trainers.py $(ARGS)

lint: $(VENV)/extras-lint $(VENV)/extras-test
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(NATIVE) benchmarks/*.cpp compat/*.cpp

format: $(VENV)/extras-lint
	ruff format .
	@clang-format -i $(NATIVE) benchmarks/*.cpp compat/*.cpp

# Python itself is not instrumented, so the sanitizer's runtime has to be preloaded.
SANITIZED := LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONSAFEPATH=1

SANITIZED_TESTS := kernels pointwise attention recurrent roi_align plans contract fp32_precision random_programs expressions functions readers retention losses grid_sample rearrangement tiers convolution \
	layout conversion aliasing gradient_hooks

# Another build, in a copy of the package under build/$(1). The arguments $(2) go to csrc/build.py.
other_build = rm -rf build/$(1)/torch_mkldnn_ext && mkdir -p build/$(1) && cp -r torch_mkldnn_ext build/$(1)/ && \
	rm -f build/$(1)/torch_mkldnn_ext/*.so && $(3) $(PYTHON) csrc/build.py build/$(1)/torch_mkldnn_ext $(2)
SHORT_RUN := test/support:test/kernels:test/semantics

# A tier that this CPU cannot run is not instrumented.
sanitize: $(VENV)/extras-test
	$(call other_build,sanitize,--flags="-O1 -g1 -w -fsanitize=address -fsanitize=undefined -fno-sanitize=vptr -fno-sanitize-recover=all" \
		--only '$(if $(shell grep -m1 avx512f /proc/cpuinfo),,(?!tier_avx512))')
	$(SANITIZED) PYTHONPATH=$(abspath build/sanitize) $(PYTEST) --capture=sys -k 'not opcheck and not kept_from' \
		$(wildcard $(SANITIZED_TESTS:%=test/*/test_%.py)) $(ARGS)

# Only the portable tier and what allocates its memory are compiled again.
sanitize-kernels: $(VENV)/extras-test
	$(call other_build,asan,--flags="-O0 -g1 -fsanitize=address" --only 'tier_portable|parallel|pool')
	grep -q __asan_report_load build/asan/torch_mkldnn_ext/*.so
	$(SANITIZED) PYTHONPATH=$(abspath build/asan):$(SHORT_RUN) ATEN_CPU_CAPABILITY=default $(PYTHON) test/support/short_run.py

# Installs Debian's packages $(2) unless the program $(1) is there.
program = command -v $(1) >/dev/null || { apt-get -qq update && apt-get -qq install --yes --no-install-recommends $(2) >/dev/null; }

CLANG_FLAGS ?= -O0
check-clang: $(VENV)/torch-$(TORCH)
	$(call program,clang++-19,clang-19)
	$(call other_build,clang,--flags="$(CLANG_FLAGS)",CXX=clang++-19)
	export PYTHONSAFEPATH=1 PYTHONPATH=$(abspath build/clang); $(PYTHON) -m torch_mkldnn_ext check

# These are CUDA builds, of 5 GB each.
test-torches:
	$(MAKE) test TORCH=2.16.0 VENV=.venv-2.16
	for version in 2.14.1 2.15.0; do \
		$(MAKE) demo TORCH=$$version VENV=.venv-$${version%.*} && .venv-$${version%.*}/bin/python -m torch_mkldnn_ext check || exit; \
	done

build/arm/torch-$(TORCH): compat/prepare_arm.sh
	rm -rf build/arm
	compat/prepare_arm.sh build/arm $(TORCH)
	touch $@

# Checks the build on the CPU $(1), and runs the tests $(2). The whole suite would take hours.
emulate = (export QEMU_CPU=$(1) PYTHONSAFEPATH=1 PYTHONPATH=$(abspath build/arm/lib):$(SHORT_RUN) OMP_WAIT_POLICY=passive; \
	build/arm/bin/python -m torch_mkldnn_ext check && build/arm/bin/python test/support/short_run.py && \
	build/arm/bin/python -m pytest -q $(2))
WITH_BF16 := max,sve=off

test-arm: $(VENV)/torch-$(TORCH) build/arm/torch-$(TORCH)
	$(call program,aarch64-linux-gnu-g++,g++-aarch64-linux-gnu)
	$(call program,qemu-aarch64,qemu-user)
	$(call program,llvm-mca-19,llvm-19)
	$(call other_build,arm/lib,--torch build/arm/packages/torch,CXX=aarch64-linux-gnu-g++)
	$(PYTHON) benchmarks/neon_model.py
	$(call emulate,neoverse-n1,test/kernels/test_pointwise.py test/kernels/test_attention.py) & first=$$!; \
	$(call emulate,$(WITH_BF16),test/api/test_conversion.py test/kernels/test_roi_align.py); second=$$?; wait $$first && exit $$second

ARCH ?= $(shell uname -m)
wheel: $(VENV)/extras-wheel
	$(PYTHON) compat/build_wheel.py $(ARCH)

test-wheel: wheel
	$(PYTHON) compat/try_installs.py $(ARGS)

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

$(VENV)/editable: $(VENV)/extras-examples setup.py
	@echo "Compiling the extension, which takes a few minutes"
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@
