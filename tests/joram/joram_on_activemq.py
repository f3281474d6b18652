"""The JORAM JMS tests on ActiveMQ with no plugin, and for two tenants with plain names. `make joram` runs this."""

import subprocess

from harness.jms import JAR, QUICK
from harness.processes import ROOT, tenantry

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


def test_two_tenants_with_plain_names_at_once(world):
    """Both use the same client ids and durable subscription names."""
    region, tenants = world.region(), ("acme", "globex")
    broker = world.activemq(region, listeners=("ssl",)).start()
    region.apply({"*": 'names = "plain"'})
    runs = []
    for tenant in tenants:
        store = world.dir / f"{tenant}.p12"
        tenantry("export", "--dir", region.enroll(tenant).dir, "--out", store, "--password", "joram")
        settings = {"keyStore": store, "trustStore": store, "keyStorePassword": "joram", "trustStorePassword": "joram"}
        flags = [f"-Djavax.net.ssl.{name}={value}" for name, value in settings.items()]
        runs.append(world.enter_context(launch(broker.url(), flags)))
    for run in runs:
        check(run)
    assert {event["identity"].split("|")[0] for event in broker.events("connected")} == set(tenants)
    assert broker.events("denied", "refused") == []
