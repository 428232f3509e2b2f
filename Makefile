PYTHON ?= python3
VENV ?= .venv
FASTDEPLOY_VENV ?= build/fastdeploy-venv
MAX_TOKENS ?= 128
export PATH := $(PATH):$(abspath $(VENV))/bin

SOURCES := $(shell find custom_ops paddle_fused -name '*.py' -o -name '*.json' -o -name '*.h' -o -name '*.cc' -o -name '*.cu*')
CXX_FILES := $(shell find custom_ops paddle_fused tests tools benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(VENV)/bin/pytest -q -n 2

.PHONY: run test test-slow test-fastdeploy test-emulator generate serve lint format check-cuda check-hip

run: $(VENV)/installed
	cd $(VENV) && bin/python -m paddle_fused

test: $(VENV)/installed $(VENV)/example-packages
	$(PYTEST)

# paddleformers brings paddlecodec, which poses as torchcodec and so breaks transformers' models.
test-slow: $(VENV)/installed
	$(VENV)/bin/pip install -q -r requirements/generate.txt -r requirements/slow.txt
	$(VENV)/bin/pip uninstall -q -y paddlecodec
	$(VENV)/bin/pytest -q -m slow

# A real tree of FastDeploy on the CPU. It can reach only loopback, and all its processes end with it.
test-fastdeploy:
	@test -f "$(FASTDEPLOY)/setup.py" || { echo "Set FASTDEPLOY=path/to/checkout"; exit 2; }
	$(MAKE) VENV=$(FASTDEPLOY_VENV) $(FASTDEPLOY_VENV)/installed $(FASTDEPLOY_VENV)/server-packages
	tools/with_fastdeploy "$(FASTDEPLOY)" $(FASTDEPLOY_VENV)/bin/pytest -q -m "fastdeploy or real_fastdeploy"

generate: $(VENV)/installed $(VENV)/example-packages
	$(VENV)/bin/python examples/generate.py $(if $(PROMPT),--prompt "$(PROMPT)") --max-tokens $(MAX_TOKENS)

# xgrammar brings PyTorch with it.
serve: $(VENV)/installed $(VENV)/example-packages
	$(VENV)/bin/pip install -q -r requirements/serve.txt
	$(VENV)/bin/python examples/serve.py

# The GPU kernels on the CPU: 32 lanes in reverse order, and 64 lanes under ASan and UBSan.
test-emulator: $(VENV)/ready
	$(VENV)/bin/python -m tools.dev_build emu32 emu64
	PYTHONPATH=build/emu32 EMULATOR_ORDER=reverse $(PYTEST)
	PYTHONPATH=build/emu64 tools/with_sanitizers $(VENV)/bin/python $(PYTEST)

check-cuda: $(VENV)/ready
	$(VENV)/bin/python -m tools.dev_build cuda

# HIP_CLANG may name a current clang++, which must then compile the kernels too.
check-hip: $(VENV)/ready
	$(VENV)/bin/python -m tools.check_hip $(if $(HIP_CLANG),--clang $(HIP_CLANG))

lint: $(VENV)/linters
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/linters
	$(VENV)/bin/ruff format
	$(VENV)/bin/python -m tools.op_reference
	$(VENV)/bin/clang-format -i $(CXX_FILES)

$(VENV)/ready: requirements/package.txt requirements/test.txt requirements/paddle-cpu.txt
	$(PYTHON) tools/make_venv.py $(VENV)
	touch $@

$(VENV)/linters: $(VENV)/ready requirements/lint.txt
	$(VENV)/bin/pip install -q --ignore-installed -r requirements/lint.txt
	touch $@

$(VENV)/example-packages: $(VENV)/ready requirements/generate.txt
	$(VENV)/bin/pip install -q -r requirements/generate.txt
	touch $@

$(VENV)/server-packages: $(VENV)/ready requirements/fastdeploy.txt requirements/fastdeploy-bare.txt
	$(VENV)/bin/pip install -q -r requirements/fastdeploy.txt
	$(VENV)/bin/pip install -q --no-deps -r requirements/fastdeploy-bare.txt
	touch $@

$(VENV)/installed: $(VENV)/ready $(SOURCES) paddle_fused_plugin.py setup_ops.py pyproject.toml tools/recipe.py tools/exports.map
	$(VENV)/bin/pip install --force-reinstall --no-deps .
	touch $@
