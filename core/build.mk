.PHONY: mutants

# Needs `cargo install cargo-mutants`. It fails if a mutant survives that .cargo/mutants.toml does not excuse.
mutants:
	cargo mutants --package tenantry-core --cargo-arg '--config=profile.dev.package."*".opt-level=2'
