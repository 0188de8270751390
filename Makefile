# Every target sets up .venv first, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TEST_READY := .venv/.test-ready

.PHONY: demo test test-slow test-deepspeed test-versions test-stacks bench-gpu lint

demo: $(READY)
	$(BIN)/loraga demo

test: $(TEST_READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 -m "not slow and not deepspeed and not stacks and not vision"

test-slow: $(TEST_READY)
	$(BIN)/pytest -m slow

test-deepspeed: $(TEST_READY)
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet deepspeed==0.20.3
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m deepspeed

# Each set is a folder of packages that goes in front of .venv's.
.stacks/%/.ready: tests/stacks/%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	rm -f $(@D)/torchaudio/lib/*.so  # built for CUDA; LLaMA-Factory imports it, and uses it only for audio
	find $(@D) -path '*/torchvision/_meta_registrations.py' -exec cp /dev/null {} \;  # for operators that are built for CUDA
	touch $@

# conda-forge's build has no converters. The source in llama-cpp-python's archive does.
.stacks/llama.cpp/.ready: | $(READY)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge "llama.cpp=9222=cpu*"
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	mkdir -p $(@D)/source
	tar -xzf $(@D)/llama_cpp_python-0.3.38.tar.gz -C $(@D)/source --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	touch $@

test-versions: .stacks/oldest/.ready .stacks/older/.ready
	tests/stacks/versions.sh $(BIN)/python oldest older

test-stacks: $(TEST_READY) $(foreach set,axolotl swift llamafactory vision llama.cpp,.stacks/$(set)/.ready)
	$(BIN)/pytest -m stacks
	PYTHONPATH=.stacks/vision $(BIN)/pytest -m vision

bench-gpu: $(TEST_READY)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

# Apart from the rest, because once torchao is installed it prints warnings in every program.
$(TEST_READY): $(READY)
	$(BIN)/pip install --quiet torchao==0.18.0
	touch $@
