.PHONY: chart

chart:
	python3 bench/chart.py > docs/performance.svg

lint::
	python3 bench/chart.py | cmp - docs/performance.svg || { echo 'the chart is out of date; run make chart'; exit 1; }

.PHONY: bench-tenants

bench:: bench-tenants

bench-tenants: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/tenants.py

.PHONY: bench-applications

bench:: bench-applications

bench-applications: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/applications.py $(PARTS)

.PHONY: bench-protocols

bench:: bench-protocols

bench-protocols: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/protocols.py $(PARTS)
