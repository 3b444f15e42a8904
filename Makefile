# Each target installs what it needs, from pinned versions, into virtual environments in this folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/$(PIP) -c requirements/pins.txt
JAVASCRIPT := examples/javascript
KERNELS := $(wildcard txl_export/backends/cpu/txl.h txl_export/backends/cpu/kernels/*)
NATIVE = $(shell find txl_export examples tests -name node_modules -prune -o \( -name '*.h' -o -name '*.c' -o -name '*.cc' -o -name '*.cpp' \) -print)
export ORT_DISABLE_TELEMETRY := 1

# What the tritonserver in the nvidia-pytriton wheel needs. TXL_SERVER_VENV names a ready one.
CAN_SERVE = $(shell $(PYTHON) -c 'import platform, sys, sysconfig; \
	libc, version = platform.libc_ver(); \
	print("yes" * (libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 35) \
	and platform.machine() == "x86_64" and sys.version_info < (3, 13) \
	and bool(sysconfig.get_config_var("Py_ENABLE_SHARED"))))')
HAS_NODE = $(shell command -v npm)

.PHONY: demo test test-kernels lint sanitize install-check benchmarks gpu-check server edge oracles javascript

demo: $(VENV)/.demo
	$(BIN)/txl-export demo

# Where the platform has no server or no Node, their tests skip and say why.
test:
	$(MAKE) -j2 $(VENV)/.test oracles $(if $(CAN_SERVE),server) $(if $(HAS_NODE),javascript)
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/install

# Every GPU kernel, for each chip and precision, on the simulator. With TXL_TENSORRT_INCLUDE, the
# C++ plugin's shell too.
test-kernels: $(VENV)/.test
	TXL_EVERY_KERNEL=1 $(BIN)/pytest -n 2 tests/gpu tests/engine $(if $(TXL_TENSORRT_INCLUDE),tests/engine/check_shell.py)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

# The fused backend's tests, under AddressSanitizer and UBSan. It needs g++.
sanitize: $(VENV)/.test
	$(BIN)/python -m tests.fused.sanitized

# Builds the wheel, and installs it slim and in full. FROM=git takes the last commit instead of a wheel.
FROM ?= wheel
install-check: $(VENV)/.test edge
	$(BIN)/pytest tests/install
	$(BIN)/pytest "tests/install/check_full_install.py::test_demo_runs[$(FROM)]"

benchmarks: $(VENV)/.test .venv-transformers/.installed .venv-engines/.installed
	$(BIN)/python -m benchmarks.peers --transformers-python .venv-transformers/bin/python \
		--engines-python .venv-engines/bin/python

# In an environment of its own, with the builder that suits this machine's chip and driver.
gpu-check:
	$(PYTHON) -m venv $(if $(wildcard /etc/nv_tegra_release),--system-site-packages) .venv-gpu
	.venv-gpu/bin/$(PIP) numpy
	.venv-gpu/bin/$(PIP) -e ".[$$(.venv-gpu/bin/python -m txl_export.tensorrt.libraries)]" pytest hypothesis psutil
	.venv-gpu/bin/python -m benchmarks.gpu_check

server: $(if $(TXL_SERVER_VENV),,.venv-server/.installed)
edge: .venv-edge/.installed
oracles: .venv-transformers/.installed .venv-finetuning/.installed .venv-rllib/.installed .venv-lm-eval/.installed
javascript: $(JAVASCRIPT)/node_modules/.package-lock.json

# Installing the package compiles its library.
$(VENV)/.demo: pyproject.toml requirements/pins.txt requirements/demo.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) -r requirements/demo.txt
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/test.txt requirements/openvino.txt
	$(INSTALL) -r requirements/test.txt
	$(INSTALL) --no-deps -r requirements/openvino.txt
	touch $@

# The server, the slim install and the oracles each need versions that the others can't have.
.venv-server/.installed .venv-lm-eval/.installed: PIP_OPTIONS = --no-deps
.venv-edge/.installed: PIP_OPTIONS = -c requirements/pins.txt
.venv-edge/.installed: requirements/pins.txt
.venv-engines/.installed: PIP_OPTIONS = --no-cache-dir
.venv-engines/.installed: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
.venv-%/.installed: requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) $(PIP_OPTIONS) -r requirements/$*.txt
	touch $@

$(JAVASCRIPT)/node_modules/.package-lock.json: $(JAVASCRIPT)/package-lock.json
	cd $(JAVASCRIPT) && npm ci --ignore-scripts --no-audit --no-fund
	touch $@
