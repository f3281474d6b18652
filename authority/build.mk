.PHONY: bench-mesh bench-region

bench:: bench-mesh bench-region

CA_PEERS := $(abspath build/peers)

# This version of cfssl needs Go 1.27.
$(CA_PEERS)/cfssl:
	GOBIN=$(@D) GOTOOLCHAIN=go1.27.3 go install github.com/cloudflare/cfssl/cmd/cfssl@v1.7.2

$(CA_PEERS)/step-ca:
	GOBIN=$(@D) CGO_ENABLED=0 go install github.com/smallstep/certificates/cmd/step-ca@v0.31.0

bench-region: $(CA_PEERS)/cfssl $(CA_PEERS)/step-ca

bench-mesh bench-region: bench-%:
	cargo build --locked --workspace --release --bins
	cargo bench --locked --workspace --bench $* --no-run
	PATH=$(CA_PEERS):$$PATH TENANTRY_OUT=$(abspath target/release) \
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
