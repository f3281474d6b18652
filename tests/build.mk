SEEDS ?= 0-9999

.PHONY: differential

# `make test` plays a few hundred of these cases.
differential: build java-tools
	SEEDS=$(SEEDS) $(PYTHON) -m pytest -n 2 tests/differential
