"""Set-ups of ActiveMQ's store: one that two brokers share, and one for each tenant."""

import re

import pytest

from harness.activemq import DEBIAN
from harness.clients import Refused
from harness.processes import ROOT, wait_until


@pytest.mark.parametrize("version", ["6.2.7", DEBIAN])
def test_a_standby_renews_its_identity_while_it_waits_and_serves_when_it_takes_over(world, version):
    region = world.region("east", "--leaf-ttl", "4s")
    active, standby = world.activemq(region, name="active"), world.activemq(region, name="standby", version=version)
    locker = '<locker><shared-file-locker lockAcquireSleepInterval="100"/></locker>'
    active.store = standby.store = (
        f'<kahaDB directory="{world.dir}/shared" journalMaxFileLength="1mb">{locker}</kahaDB>'
    )
    world.closing(active.start().local()).send("/queue/T.acme.x", "kept", persistent=True)
    standby.launch().wait_for_log("is locked by another server")
    expiry = standby.identity.leaf().not_valid_after_utc
    wait_until(lambda: standby.identity.leaf().not_valid_after_utc > expiry, what="a renewal")
    assert "Tenantry guards broker" not in standby.log()

    active.kill()
    standby.ready()
    client = world.jms(standby, None, node=region.enroll("acme").dir, url=f"failover:({standby.url()})")
    client.subscribe("/queue/T.acme.x")
    assert client.receive().text == "kept"


def test_the_documented_store_for_each_tenant_keeps_a_pinned_journal_from_the_others(world):
    def documented(element):
        xml = re.search(rf"<{element}\b.*</{element}>", (ROOT / "docs" / "activemq.md").read_text(), re.DOTALL)[0]
        return xml.replace("${activemq.data}", str(world.dir)).replace(" gb", " mb").replace("32mb", "1mb")

    region = world.region()
    broker = world.activemq(region, {"tenant_max_bytes": 1_000_000})
    broker.store, broker.extra = documented("mKahaDB"), documented("systemUsage")
    broker.start()
    acme, globex = (world.jms(broker, region.enroll(tenant)) for tenant in ("acme", "globex"))
    acme.subscribe("/queue/T.acme.read")
    # acme stays far below its quota, yet each small message that it leaves keeps a journal file.
    with pytest.raises(Refused, match="Persistent store is Full"):
        for _ in range(100):
            acme.send("/queue/T.acme.unread", "small", persistent=True)
            acme.send("/queue/T.acme.read", "x" * 300_000, persistent=True)
            acme.receive()
    globex.subscribe("/queue/T.globex.x")
    globex.send("/queue/T.globex.x", "unaffected", persistent=True)
    assert globex.receive().text == "unaffected"
