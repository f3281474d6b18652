.PHONY: chart

chart:
	python3 bench/chart.py > docs/performance.svg

lint::
	python3 bench/chart.py | cmp - docs/performance.svg || { echo 'the chart is out of date; run make chart'; exit 1; }

NATS_VERSION := 2.15.3
NATS_SERVER ?= build/nats-$(NATS_VERSION)/nats-server
ARTEMIS := build/artemis-2.57.0
BROKER_PARTS := topics persistent neighbour idle
PEER_PARTS = $(or $(PARTS),$(BROKER_PARTS) plugin signing)
BENCH := TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON)

build/nats-%/nats-server:
	GOBIN=$(abspath $(@D)) go install github.com/nats-io/nats-server/v2@v$*

build/artemis-%/ready: bench/artemis/pom.xml
	rm -rf $(@D)
	$(MVN_DEPENDENCY):copy-dependencies -f $< -DoutputDirectory=$(abspath $(@D)) -Dartemis.version=$*
	touch $@

.PHONY: bench-peers

bench:: bench-peers

# Needs Go, unless NATS_SERVER names a nats-server, and Debian's mosquitto and libaio1.
bench-peers: $(VENV)/ready $(filter build/%,$(NATS_SERVER)) $(ARTEMIS)/ready build/activemq-6.3.3/ready
	$(if $(filter-out $(BROKER_PARTS) plugin signing,$(PARTS)),$(error PARTS are among: $(BROKER_PARTS) plugin signing))
	cargo build --locked --release --workspace --bins --example load
	$(MAKE) PROFILE=release java-tools
	$(if $(filter $(BROKER_PARTS),$(PEER_PARTS)),NATS_SERVER=$(NATS_SERVER) ARTEMIS=$(ARTEMIS) \
		$(BENCH) bench/broker.py $(filter $(BROKER_PARTS),$(PEER_PARTS)))
	$(if $(filter plugin,$(PEER_PARTS)),$(BENCH) bench/plugin.py policy)
	$(if $(filter signing,$(PEER_PARTS)),$(MAKE) bench-signing)

.PHONY: bench-tenants

bench:: bench-tenants

bench-tenants: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	$(BENCH) bench/tenants.py

.PHONY: bench-applications

bench:: bench-applications

bench-applications: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	$(BENCH) bench/applications.py $(PARTS)

.PHONY: bench-protocols

bench:: bench-protocols

bench-protocols: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	$(BENCH) bench/protocols.py $(PARTS)
