.PHONY: bench-mesh bench-region

bench:: bench-mesh bench-region

bench-mesh bench-region: bench-%:
	cargo bench --locked --workspace --bench $* --no-run
	taskset --cpu-list 1 cargo bench --locked --workspace --bench $*

.PHONY: test-previous

# The commit of the previous release, which is built from this repository's history.
PREVIOUS := ce2518e

build/$(PREVIOUS)/target/debug/tenantry:
	mkdir -p build/$(PREVIOUS)
	git archive $(PREVIOUS) | tar -x -C build/$(PREVIOUS)
	cd build/$(PREVIOUS) && cargo build --locked --bin tenantry

test-previous: build/$(PREVIOUS)/target/debug/tenantry build
	TENANTRY_PREVIOUS=$(abspath $<) $(PYTHON) -m pytest tests/trust/test_previous_release.py

.PHONY: test-failover

# `make test` runs the same with 600.
test-failover: build
	CERTIFICATES=10000 $(PYTHON) -m pytest tests/trust/test_failover.py

lint::
	test -z "$$(gofmt -l tests/trust/spiffe)"
	cd tests/trust/spiffe && go vet
