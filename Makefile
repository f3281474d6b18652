# Each component's build.mk adds its own steps to the double-colon targets below.

PROFILE ?= dev
OUT := target/$(patsubst dev,debug,$(PROFILE))
VENV := build/venv
PYTHON := $(VENV)/bin/python
# .ci/run installs cargo-deny here if the machine lacks it.
CARGO_DENY := $(or $(wildcard build/tools/bin/cargo-deny),cargo deny)
export TENANTRY_OUT := $(abspath $(OUT))

.PHONY: build rust test test-long lint check bench dist package clean
.NOTPARALLEL:

build:: rust $(VENV)/ready

rust:
	cargo build --locked --workspace --profile $(PROFILE)

$(VENV)/ready: tests/requirements.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

test: lint check
	$(PYTHON) -m pytest -n 4 --dist loadgroup -m 'not long'

test-long: build java-tools build/activemq-6.3.3/ready
	$(PYTHON) -m pytest -n 3 --dist loadgroup -m long

lint:: $(VENV)/ready
	cargo fmt --check
	$(CARGO_DENY) --locked check licenses bans sources
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check

check:: build
	cargo test --locked --workspace --profile $(PROFILE)

dist:
	$(MAKE) PROFILE=release package

package:: build
	rm -rf dist
	mkdir dist
	cp $(OUT)/tenantry dist/

clean:
	rm -rf build dist target java-plugin/target

include $(wildcard */build.mk)
