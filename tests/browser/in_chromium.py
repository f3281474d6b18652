"""A page in headless Chromium holds a ticket, and talks to a JMS client with stomp.js and MQTT.js.

`make test-browser` runs this. Chromium checks the listener's certificate as it always does, against a store that holds
one CA.
"""

import contextlib
import itertools
import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tenantry

from harness.processes import PATIENCE, free_port
from harness.signing import run

CHROMIUM = shutil.which(os.environ.get("CHROMIUM", "chromium"))
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --no-proxy-server"
POLICY = 'tickets = true\n[groups.viewers]\nread = ["/topic/user.{holder}"]\nwrite = ["/topic/chat"]'
OWN_CERTIFICATE = """<property name="ticketSslContext">
  <sslContext xmlns="http://activemq.apache.org/schema/core" keyStore="file:{}" keyStorePassword="changeit"/>
</property>"""


@contextlib.contextmanager
def back_end(node, url, port):
    """Serves the page and its ticket. Yields its address, and a queue of what the page reports."""
    reports = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=Path(__file__).parent)

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_GET(self):
            if self.path != "/ticket":
                return super().do_GET()
            return self.answer(json.dumps({"url": url, "ticket": node.ticket("alice", groups=["viewers"], ttl=600)}))

        def do_POST(self):
            reports.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.answer("")

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/page.html", reports
        finally:
            server.shutdown()


@contextlib.contextmanager
def chromium(home, page, ca):
    assert CHROMIUM and shutil.which("certutil"), "install the packages chromium and libnss3-tools"
    store = home / ".pki" / "nssdb"
    store.mkdir(parents=True)
    run("certutil", "-d", f"sql:{store}", "-N", "--empty-password")
    if ca:
        run("certutil", "-d", f"sql:{store}", "-A", "-t", "C,,", "-n", "ca", "-i", ca)
    # The browser's own services must not be looked up.
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--user-data-dir={home / 'profile'}", "--remote-debugging-port=0"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    with (home / "chromium.log").open("wb") as log:
        environment = {**os.environ, "HOME": str(home)}
        browser = subprocess.Popen([CHROMIUM, *flags, page], env=environment, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()


def web_certificate(folder):
    """A key store such as a public CA's customer has, and that CA's certificate."""
    request = "req -x509 -newkey rsa:2048 -nodes -days 2"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for command in (
        f"{request} -subj /CN=Public -keyout ca.key -out ca.pem",
        f"{request} -subj /CN=web -CA ca.pem -CAkey ca.key -keyout key.pem -out chain.pem {extensions}",
        "pkcs12 -export -in chain.pem -inkey key.pem -out web.p12 -passout pass:changeit",
    ):
        run("openssl", *command.split(), cwd=folder)
    return folder / "web.p12", folder / "ca.pem"


def two(reports):
    return sorted(reports.get(timeout=3 * PATIENCE) for _ in range(2))


@pytest.mark.parametrize(
    ("version", "trusted"),
    [*itertools.product(["6.2.7", "6.3.3"], ["a public CA", "the region's CA"]), ("standalone", "the region's CA")],
)
def test_a_page_exchanges_messages_until_its_signer_is_revoked(world, tmp_path, trusted, version):
    region, port = world.region(), free_port()
    if version == "standalone":
        broker = world.standalone(region, {"tickets": True, "websocket_origins": [f"http://127.0.0.1:{port}"]})
    else:
        broker = world.activemq(region, version=version)
        broker.add_websocket()
    ca = broker.identity.dir / "ca.pem"
    if trusted == "a public CA":
        key_store, ca = web_certificate(tmp_path)
        broker.plugin_properties = OWN_CERTIFICATE.format(key_store)
    broker.start()
    region.apply({"acme": POLICY})
    web, service = region.enroll("acme", "web"), world.jms(broker, region.enroll("acme", "service"))
    service.subscribe("/topic/T.acme.chat")

    with tenantry.Node(web.dir) as node, back_end(node, broker.url("wss-tickets"), port) as (page, reports):
        with chromium(tmp_path / "distrusting", page, None):
            assert two(reports) == ["mqtt closed", "stomp closed"]
        with chromium(tmp_path / "trusting", page, ca):
            received = sorted((it.text, it.stamps) for it in (service.receive(), service.receive()))
            assert received == [(text, ("acme|east|web~alice", "acme")) for text in ("mqtt", "stomp")]
            service.send("/topic/T.acme.user.bob", "for another")
            service.send("/topic/T.acme.user.alice", "hello")
            assert two(reports) == ["mqtt got hello", "stomp got hello"]
            region.revoke(web)
            assert two(reports) == ["mqtt closed", "stomp closed"]
