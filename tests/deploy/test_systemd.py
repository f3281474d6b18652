"""The systemd units. Nothing here starts systemd."""

import re
import shlex
import subprocess

import pytest

from harness.operator import refusal
from harness.processes import ROOT, TENANTRY

UNITS = sorted((ROOT / "deploy/systemd").iterdir())


def test_systemd_has_no_complaint(tmp_path):
    for unit in UNITS:
        (tmp_path / unit.name).write_text(unit.read_text().replace("ExecStart=tenantry ", f"ExecStart={TENANTRY} "))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    # A misspelt setting is only a warning.
    assert done.returncode == 0 and "tenantry-" not in done.stderr, done.stderr


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_the_command_lacks_only_its_state_and_the_package_makes_its_user(unit, tmp_path):
    text = unit.read_text()
    (tmp_path / "tenantry").mkdir()
    (tmp_path / "tenantry/broker.toml").write_text((ROOT / "deploy/debian/broker.toml").read_text())
    command = re.search(r"^ExecStart=tenantry (.*)", text, re.M)[1]
    values = {
        "%S": tmp_path,
        "%E": tmp_path,
        "%i": "a1",
        "$OPTIONS": "",
        "${LISTEN}": "127.0.0.1:0",
        "${BROKER}": "127.0.0.1:1",
    }
    for name, value in values.items():
        command = command.replace(name, str(value))
    assert " holds no " in refusal(*shlex.split(command))
    writable = re.search(r"^StateDirectory=(.*)", text, re.M)[1].split()
    assert re.findall(r"%S/(\S+)", text) == writable
    assert f"u {re.search(r'^User=(.*)', text, re.M)[1]} " in (ROOT / "deploy/debian/sysusers.conf").read_text()
