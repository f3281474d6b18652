"""The JORAM JMS tests on ActiveMQ with no plugin, and on both brokers for two tenants with plain names.

`make joram` runs this.
"""

import subprocess

import pytest

from harness.jms import JAR, QUICK, key_store_flags
from harness.processes import ROOT

CLASS_PATH = f"{ROOT}/build/joram:{ROOT}/build/joram/*:{ROOT}/tests/joram:{JAR}"
ALL_PASSED = "OK (196 tests)"


def launch(url, flags=()):
    command = ["java", *QUICK, *flags, "-cp", CLASS_PATH, "Joram", url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check(run):
    output = run.communicate()[0]
    assert run.returncode == 0 and ALL_PASSED in output, output


def test_with_no_plugin(world):
    broker = world.activemq(world.region(), listeners=("tcp",))
    broker.plugin = False
    check(world.enter_context(launch(broker.start().url("tcp"))))


@pytest.mark.parametrize("kind", ["activemq", "standalone"])
def test_two_tenants_with_plain_names_at_once(world, kind):
    """Both use the same client ids and durable subscription names."""
    region, tenants = world.region(), ("acme", "globex")
    broker = getattr(world, kind)(region).start()
    region.apply({"*": 'names = "plain"'})
    flags = [key_store_flags(region.enroll(tenant), world.dir) for tenant in tenants]
    runs = [world.enter_context(launch(broker.url(), it)) for it in flags]
    for run in runs:
        check(run)
    assert {event["identity"].split("|")[0] for event in broker.events("connected")} == set(tenants)
    assert broker.events("denied", "refused") == []
