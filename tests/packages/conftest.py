import pytest


@pytest.fixture(scope="session", autouse=True)
def unoptimised():
    """These tests are about installing, so a step that insists on the release profile is not optimised either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MATURIN_PEP517_ARGS", "--profile dev")
        for setting, value in {"OPT_LEVEL": "0", "LTO": "off", "CODEGEN_UNITS": "256"}.items():
            patch.setenv(f"CARGO_PROFILE_RELEASE_{setting}", value)
        yield
