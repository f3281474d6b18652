.PHONY: bench-mesh bench-region

bench:: bench-mesh bench-region

bench-mesh bench-region: bench-%:
	cargo bench --locked -p tenantry-authority --bench $*
