STOMPJS := tests/broker/stompjs
FUZZ_SECONDS ?= 300
FUZZ_BROKER ?= frames selectors openwire mqtt websocket
CRASHES ?= 100000

.PHONY: bench-broker fuzz-broker test-crashes

$(STOMPJS)/node_modules/ready: $(STOMPJS)/package-lock.json
	cd $(STOMPJS) && npm ci --silent --ignore-scripts
	touch $@

check:: $(STOMPJS)/node_modules/ready

lint::
	rustfmt --check --edition 2024 $(wildcard broker/fuzz/fuzz_targets/*.rs)

bench:: bench-broker

bench-broker: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/broker.py plain

test-crashes:
	STORE_CRASHES=$(CRASHES) cargo test --locked --workspace --lib survives_every_crash

# Needs `cargo install cargo-fuzz`.
fuzz-broker:
	cp Cargo.lock broker/fuzz/
	for target in $(FUZZ_BROKER); do \
		cargo fuzz run --fuzz-dir broker/fuzz --sanitizer none --codegen-units 16 $$target -- \
			-dict=broker/fuzz/words.dict -max_total_time=$(FUZZ_SECONDS) -timeout=10 -rss_limit_mb=1024 || exit; \
	done
