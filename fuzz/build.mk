FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))

.PHONY: fuzz

lint::
	rustfmt --check --edition 2024 $(wildcard fuzz/src/*.rs fuzz/fuzz_targets/*.rs)

# Needs `cargo install cargo-fuzz`. The parsers are safe Rust, so no sanitizer runs, and stable Rust will do.
fuzz:
	cp Cargo.lock fuzz/
	python3 fuzz/seed.py
	for target in $(FUZZ_TARGETS); do \
		cargo fuzz run --sanitizer none --codegen-units 16 $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -rss_limit_mb=1024 || exit; \
	done
