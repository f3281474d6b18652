"""Everything that one test, or one group of tests, starts."""

import contextlib

from harness.activemq import ActiveMQ
from harness.jms import Jms
from harness.proxy import Proxy
from harness.standalone import Standalone
from harness.stomp_client import Stomp
from harness.trust import Global, Region


class World(contextlib.ExitStack):
    """Makes servers and clients, and ends them all on exit. Regions and globals start at once; brokers do not."""

    def __init__(self, directory, jvm=None):
        super().__init__()
        self.dir = directory
        self._jvm = jvm

    def own(self, server):
        self.callback(server.kill)
        return server

    def region(self, name="east", *flags):
        return self.own(Region(self.dir / name, name, *flags)).start()

    def global_(self, name):
        return self.own(Global(self.dir / name, name)).start()

    def activemq(self, region, settings=None, name=None, **options):
        name = name or f"{region.name}-mq"
        return self.own(ActiveMQ(self.dir / name, region.enroll("_broker", name), settings, **options))

    def standalone(self, region, settings=None, name=None):
        name = name or f"{region.name}-standalone"
        return self.own(Standalone(self.dir / name, region.enroll("_broker", name), settings))

    def proxy(self, identity, *ports, **options):
        """A running `tenantry proxy` for the brokers at these ports."""
        return self.own(Proxy(self.dir, identity, ports, **options)).start()

    def closing(self, client):
        self.callback(client.close)
        return client

    def jms(self, broker, identity, scheme="ssl", **options):
        """The identity may be None. A client trusts the broker's region, as its operator would set up."""
        if "ssl" in scheme and "node" not in options:
            options = {"ca": options.get("ca") or broker.identity.dir / "ca.pem", **options}
        url = options.pop("url", None) or broker.url(scheme).replace("auto+", "").replace("nio+", "")
        return self.closing(Jms(self._jvm(), url, identity=identity and identity.dir, **options))

    def stomp(self, broker, identity, scheme=None, **options):
        if scheme is None or "ssl" in scheme:
            options["ca"] = options.get("ca") or broker.identity.dir / "ca.pem"
        return self.closing(Stomp(broker.ports[scheme] if scheme else broker.stomp_port, identity, **options))
