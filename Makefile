# The version that TensorFlow needs, if it is installed. The demo also runs on a later one.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint stress bench stubs

demo: .venv/base
	$(BIN)/sageserve demo

test: .venv/all
	@scripts/install-redis.sh
	@scripts/install-postgresql.sh
	@scripts/install-seaweedfs.sh
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The fault tests in their long form, and two ten-minute soaks.
stress: .venv/all
	@scripts/install-redis.sh
	STRESS=1 $(BIN)/pytest --quiet tests/server/test_many_servers.py tests/graph_store/test_store_faults.py \
		tests/engine/test_shared_tier.py tests/server/test_raw_row_faults.py tests/server/test_decoder_fuzzing.py \
		tests/server/test_trained_events.py tests/training/test_two_stage.py tests/engine/test_cache_state_machine.py \
		tests/model_store/test_imported_forms.py
	@scripts/install-seaweedfs.sh
	STRESS=1 $(BIN)/pytest --quiet -rP tests/distributed
	$(BIN)/python -m benchmarks soak typed-soak

# ONLY names the parts to run. docs/performance.md lists them, and says how to set up the peer.
bench: .venv/all
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

# With an old generator, since stubs refuse a gRPC or protobuf older than the one that made them. Needs Python 3.11.
stubs:
	python3.11 -m venv .venv/stubs
	.venv/stubs/bin/pip install --quiet grpcio-tools==1.50.0 'setuptools<80'
	.venv/stubs/bin/python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos --grpc_python_out=protos \
		sageserve/v1/embedding.proto

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/all: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[database,ray,train,trace,dev]"
	@touch $@ .venv/base
