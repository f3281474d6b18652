.PHONY: bench-mesh bench-region

bench:: bench-mesh bench-region

bench-mesh bench-region: bench-%:
	cargo bench --locked --workspace --bench $* --no-run
	taskset --cpu-list 1 cargo bench --locked --workspace --bench $*
