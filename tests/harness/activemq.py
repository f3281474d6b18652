"""A stock ActiveMQ, set up through its XML file alone."""

import contextlib
import os
import shutil
import subprocess
from xml.sax.saxutils import quoteattr

from harness.clients import Refused
from harness.jms import JAR, QUICK, Jms, Jvm, java
from harness.processes import events_in, free_port, wait_until

DEBIAN = "debian"
DEBIAN_HOME = "/usr/share/activemq"
XML = """<beans xmlns="http://www.springframework.org/schema/beans"
    xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
    xsi:schemaLocation="http://www.springframework.org/schema/beans
      http://www.springframework.org/schema/beans/spring-beans.xsd
      http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">
  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="{name}" dataDirectory={data} {attributes}>
    <destinationPolicy><policyMap><policyEntries>
      <policyEntry queue="&gt;" prioritizedMessages="true"
        advisoryForConsumed="{advisories}" expireMessagesPeriod="{expiry_period}"/>
    </policyEntries></policyMap></destinationPolicy>
    <managementContext><managementContext createConnector="false"/></managementContext>
    <networkConnectors>{bridges}</networkConnectors>
    <persistenceAdapter>{store}</persistenceAdapter>
    {plugins}
    {extra}
    <transportConnectors>{listeners}</transportConnectors>
  </broker>
</beans>
"""
LOG4J = """log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
"""
BEAN = '<bean xmlns="http://www.springframework.org/schema/beans" class="io.tenantry.activemq.TenantryPlugin">{}</bean>'


class ActiveMQ(Jvm):
    """Change the attributes between starts to change the set-up. The ports and the store stay."""

    def __init__(self, directory, identity, settings=None, version="6.2.7", listeners=("ssl", "stomp+ssl")):
        super().__init__(directory)
        self.name = self.dir.name
        self.identity = identity
        self.version = version
        self.settings = dict(settings or {})
        self.ports = {scheme: free_port() for scheme in listeners}
        self.plugin = True
        self.properties = {}
        self.flags = QUICK
        self.wrapper = []
        self.attributes = {"useJmx": "true"}
        self.advisories = False
        self.journal = "1mb"
        # Further attributes of the broker's own KahaDB.
        self.kahadb = {}
        # Milliseconds between a queue's searches for expired messages, or 0 for none.
        self.expiry_period = 500
        # The XML of a persistence adapter, in place of the broker's own KahaDB.
        self.store = None
        # The XML of further properties of the plugin's bean.
        self.plugin_properties = ""
        self.other_plugins = ""
        self.extra = ""
        self.bridges = []

    @property
    def stomp_port(self):
        return self.ports["stomp+ssl"]

    def url(self, scheme="ssl"):
        """A connector is named by its scheme, which `-` and a word may follow."""
        return f"{scheme.partition('-')[0]}://127.0.0.1:{self.ports[scheme]}"

    def add_websocket(self):
        """Adds the connectors `wss` and `wss-tickets`, unless the broker is Debian's, which has no such transport."""
        if self.version != DEBIAN:
            self.ports |= {"wss": free_port(), "wss-tickets": free_port()}
            self.settings["ticketConnectors"] = "wss-tickets"

    def bridge_to(self, peer, scheme="ssl", inside="", **attributes):
        uri = f"static:({peer.url(scheme)})?initialReconnectDelay=100&useExponentialBackOff=false"
        self.bridges.append(({"name": f"to-{peer.name}", "uri": uri, "networkTTL": "3", **attributes}, inside))

    def _xml(self):
        def attributes(pairs):
            return " ".join(f"{name}={quoteattr(str(value))}" for name, value in pairs.items())

        settings = {"identityDir": self.identity.dir, **self.settings} if self.identity else self.settings
        properties = "".join(f"<property {attributes({'name': n, 'value': v})}/>" for n, v in settings.items())
        bean = BEAN.format(properties + self.plugin_properties)
        plugins = (bean if self.plugin else "") + self.other_plugins
        kahadb = {"directory": self.dir / "data" / "kahadb", "journalMaxFileLength": self.journal, **self.kahadb}
        return XML.format(
            name=self.name,
            data=quoteattr(str(self.dir / "data")),
            store=self.store or f"<kahaDB {attributes(kahadb)}/>",
            attributes=attributes(self.attributes),
            expiry_period=self.expiry_period,
            advisories=str(self.advisories).lower(),
            bridges="".join(
                f"<networkConnector {attributes(a)}>{inside}</networkConnector>" for a, inside in self.bridges
            ),
            plugins=plugins and f"<plugins>{plugins}</plugins>",
            extra=self.extra,
            listeners="".join(f'<transportConnector name="{it}" uri="{self.url(it)}"/>' for it in self.ports),
        )

    def launch(self):
        xml = self.dir / "activemq.xml"
        xml.write_text(self._xml())
        flags = [*self.flags, *(f"-D{name}={value}" for name, value in self.properties.items())]
        ready = "For help or more information"
        if self.version != DEBIAN:
            command = [*self.wrapper, *java(self.version, flags), "Driver", xml]
            return self.spawn(command, ready, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self.dir)
        assert os.path.isdir(DEBIAN_HOME), "install Debian's activemq package"
        for folder in ("lib", "conf"):
            (self.dir / folder).mkdir(exist_ok=True)
        shutil.copy(JAR, self.dir / "lib")
        (self.dir / "conf" / "log4j.properties").write_text(LOG4J)
        homes = [f"-Dactivemq.home={DEBIAN_HOME}", f"-Dactivemq.base={self.dir}"]
        command = ["java", *flags, *homes, "-jar", f"{DEBIAN_HOME}/bin/activemq.jar", "start", f"xbean:file:{xml}"]
        return self.spawn(command, ready, cwd=self.dir)

    def local(self, **options):
        """A client inside the broker's process."""
        return Jms(self, f"vm://{self.name}?create=false", **options)

    def status(self, attribute):
        return self.call("attribute", bean=f'io.tenantry:type=Plugin,broker="{self.name}"', name=attribute)

    def _bean(self, name, kind="Queue"):
        return f"org.apache.activemq:type=Broker,brokerName={self.name},destinationType={kind},destinationName={name}"

    def queue(self, name, attribute, kind="Queue"):
        return self.call("attribute", bean=self._bean(name, kind), name=attribute)

    def move(self, queue, target):
        """Moves all of a queue's messages through JMX, and returns their number."""
        return self.call("move", bean=self._bean(queue), to=target)

    def stand_ins(self):
        """The JMX names of its stand-ins for other brokers' temporary destinations, and of their advisory topics."""
        bean = f"org.apache.activemq:type=Broker,brokerName={self.name}"
        kinds = ("TemporaryQueues", "TemporaryTopics", "Topics")
        return [it for kind in kinds for it in self.call("attribute", bean=bean, name=kind) if "tenantry|" in it]

    @property
    def audit_log(self):
        return self.dir / "data" / "tenantry-audit.jsonl"

    def events(self, *kinds):
        return events_in(self.audit_log, kinds)

    def wait_for_demand(self, queue, consumers=1):
        """Waits until a bridge, or anyone else, consumes from a queue here."""

        def has_consumers():
            with contextlib.suppress(Refused):
                return self.queue(queue, "ConsumerCount") >= consumers

        wait_until(has_consumers, what=f"demand for {queue}")


def start_all(*brokers):
    for broker in brokers:
        broker.launch()
    for broker in brokers:
        broker.ready()
