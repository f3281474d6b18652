"""The checks of tests/jms/Features.java, with each stock client. ActiveMQ passes them too, which shows them right."""

import re
import subprocess

import pytest

from harness.jms import JAVAX_CLIENT, QUICK, key_store_flags
from harness.processes import ROOT

pytestmark = pytest.mark.only("jms", "6.2.7|standalone")

SOURCE = (ROOT / "tests" / "jms" / "Features.java").read_text()
CLIENTS = {
    "5.17": ("javax", ":".join(JAVAX_CLIENT)),
    "6.2.7": ("jakarta", f"{ROOT}/build/activemq-6.2.7/*"),
    "6.3.3": ("jakarta", f"{ROOT}/build/activemq-6.3.3/*"),
}
LOOSE = "{}?wireFormat.tightEncodingEnabled=false&wireFormat.cacheEnabled=false&wireFormat.version=10"


def check(site, folder, client, url, tenant, subtree):
    package, class_path = CLIENTS[client]
    source = folder / "Features.java"
    source.write_text(SOURCE.replace("jakarta.", f"{package}."))
    flags = [*QUICK, "-Dfile.encoding=UTF-8", *key_store_flags(site.identity(tenant, "a1"), folder), "-cp", class_path]
    command = ["java", *flags, source, url.format(site.broker.url()), subtree]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert set(re.findall(r"^passed (\w+)", output, re.M)) == set(re.findall(r"public void (\w+)", SOURCE)), output


def test_with_failover_and_plain_names(site, tmp_path, owner):
    site.region.apply({owner: 'names = "plain"'})
    check(site, tmp_path, "6.2.7", "failover:({})", owner, "")


@pytest.mark.long
@pytest.mark.only("standalone")
@pytest.mark.parametrize(
    ("client", "url"), [("5.17", "{}"), ("6.3.3", "{}"), ("6.2.7", LOOSE)], ids=["5.17", "6.3.3", "loose"]
)
def test_with_other_clients_and_wire_options(site, tmp_path, owner, client, url):
    check(site, tmp_path, client, url, owner, f"T.{owner}.")
