PYTHON_PACKAGE := ffi-python/python/tenantry

# Tests import the package from the source tree, beside the library that cargo has already built.
build:: rust $(VENV)/ready
	install $(OUT)/libtenantry_python.so $(PYTHON_PACKAGE)/_native.abi3.so
	echo "$(abspath ffi-python/python)" > "$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/tenantry.pth"

lint:: $(VENV)/ready
	$(PYTHON) -m mypy $(PYTHON_PACKAGE) ffi-python/examples bench

check:: build
	$(PYTHON) -m mypy.stubtest --mypy-config-file pyproject.toml tenantry._native

package::
	$(PYTHON) -m maturin build --locked --profile $(PROFILE) --out dist

.PHONY: test-packages

test-packages:: build java-tools
	$(PYTHON) -m pytest tests/packages/install_*.py
