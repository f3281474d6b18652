STOMPJS := tests/broker/stompjs

.PHONY: bench-broker

$(STOMPJS)/node_modules/ready: $(STOMPJS)/package-lock.json
	cd $(STOMPJS) && npm ci --silent --ignore-scripts
	touch $@

check:: $(STOMPJS)/node_modules/ready

bench:: bench-broker

bench-broker: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/broker.py
