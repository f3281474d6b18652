lint:: $(VENV)/ready
	$(PYTHON) -m mypy deploy/package.py

package::
ifeq ($(shell command -v dpkg-shlibdeps),)
	@echo "dpkg-dev is not installed: the Debian package and the image are left out."
else
	$(PYTHON) deploy/package.py $(OUT)/tenantry dist
endif
