.PHONY: mutants

# Needs `cargo install cargo-mutants`. One harmless mutant survives that .cargo/mutants.toml cannot excuse: without
# the field `certified` in `judge`, which is a cache, the same answer takes longer.
mutants:
	cargo mutants --package tenantry-core --cargo-arg '--config=profile.dev.package."*".opt-level=2'
