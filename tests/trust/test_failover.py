"""Three servers on one PostgreSQL under load, while each is killed in turn and the database crashes.

`make test-failover` runs it with 10,000 enrolments and renewals.
"""

import base64
import collections
import http.client
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.postgres import Postgres
from harness.processes import PATIENCE, tenantry, wait_until
from harness.replicas import replicate
from harness.trust import Region, tls_context

CERTIFICATES = int(os.environ.get("CERTIFICATES", "600"))
CLIENTS = 6


class Caller:
    """Posts to a random server, and again to any until one has decided."""

    def __init__(self, servers, context, seed):
        self._connections = [http.client.HTTPSConnection("127.0.0.1", it.port, context=context) for it in servers]
        self._random, self.retries = random.Random(seed), 0

    def post(self, route, body):
        deadline = time.monotonic() + 2 * PATIENCE
        while time.monotonic() < deadline:
            connection = self._random.choice(self._connections)
            try:
                connection.request("POST", route, body() if callable(body) else json.dumps(body))
                response = connection.getresponse()
                reply = json.load(response)
                if response.status not in (429, 503):
                    return response.status == 200, reply
                # Too many failures from one address hide their cause, but are refusals all the same.
                if response.status == 429:
                    return False, reply
            except (OSError, http.client.HTTPException):
                connection.close()
            self.retries += 1
            time.sleep(0.02)
        raise TimeoutError(route)

    def enrol(self, token, agent):
        """The new node's key and leaf, or nothing."""
        key, encoded = ec.generate_private_key(ec.SECP256R1()), token.removeprefix("tenantry1_").partition(".")[0]
        secret = base64.urlsafe_b64encode(base64.urlsafe_b64decode(encoded + "==")[33:65]).decode().rstrip("=")
        request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
        csr = request.public_bytes(serialization.Encoding.PEM).decode()
        accepted, reply = self.post("/v1/enroll", {"secret": secret, "agent": agent, "csr": csr})
        assert accepted or reply["error"] in ("denied", "revoked", "unavailable"), reply
        return accepted and (key, reply["leaf"])

    def renew(self, node):
        def statement():
            claims = {"iat": int(time.time()), "since": 0, "sequence": 0}
            return jwt.encode(claims, node[0], "ES256", {"typ": "tenantry-renew", "x5c": [node[1]]})

        accepted, reply = self.post("/v1/renew", statement)
        assert accepted or reply["error"] == "revoked", reply
        return accepted


def uid(node):
    leaf = x509.load_der_x509_certificate(base64.b64decode(node[1]))
    return leaf.subject.get_attributes_for_oid(x509.NameOID.USER_ID)[0].value


@pytest.mark.timeout(300 + CERTIFICATES // 10)
def test_nothing_is_given_twice_or_lost_and_no_client_is_cut(world):
    database = world.own(Postgres(durable=True)).start()
    east = Region(world.dir / "east", "east", "--store", database.database())
    servers = replicate(world, east, 3)
    broker, root = world.standalone(east).start(), east.enroll("acme", "root")
    tenantry("enroll", "--dir", root.dir, "--replace", "--agent", "admin", "--token", east.token("--admin"))
    client, doomed = world.stomp(broker, east.enroll("acme")), east.enroll("acme")
    client.subscribe("/queue/T.acme.pulse")
    context, standing = (
        tls_context(root, root.dir / "ca.pem"),
        east.token("--tenant", "acme", "--uses", "unlimited", "--ttl", "1d"),
    )
    local, callers, issued = threading.local(), [], []

    def caller():
        if not hasattr(local, "caller"):
            local.caller = Caller(servers, context, len(callers))
            callers.append(local.caller)
        return local.caller

    def contest(number):
        """Two joiners race for one single-use token, or for one name. The winner renews, and some are revoked."""
        token = standing
        if number % 2:
            token = caller().post("/v1/admin/tokens/create", {"tenant": "acme"})[1]["token"]
        names = [f"c{number}", f"c{number}b" if number % 2 else f"c{number}"]
        rival = rivals.submit(lambda: caller().enrol(token, names[1]))
        (winner,) = filter(None, [caller().enrol(token, names[0]), rival.result()])
        assert caller().renew(winner)
        issued.extend([number] * 2)
        if number % 10:
            return winner, False
        assert caller().post("/v1/admin/nodes/revoke", {"uid": uid(winner)})[0]
        assert not caller().renew(winner)
        return winner, True

    with ThreadPoolExecutor(CLIENTS) as rivals, ThreadPoolExecutor(CLIENTS) as pool:
        contests = [pool.submit(contest, number) for number in range(CERTIFICATES // 2)]
        victims = [*servers, database] * (1 if CERTIFICATES < 5000 else 3)

        def wait_for(share):
            while len(issued) < CERTIFICATES * share / (len(victims) + 1) and not all(it.done() for it in contests):
                client.send("/queue/T.acme.pulse", "beat")
                assert client.receive().text == "beat"
                time.sleep(0.02)

        for turn, victim in enumerate(victims, 1):
            wait_for(turn)
            assert not all(it.done() for it in contests)
            if victim is database:
                database.crash()
            else:
                victim.kill()
                wait_for(turn + 0.5)
            victim.start()
        outcomes = [it.result() for it in contests]

    nodes = [
        it for it in json.loads(tenantry("list", "--dir", east.dir, "--json")) if it["identity"].startswith("acme")
    ]
    stored = {node["uid"]: bool(node["revoked"]) for node in nodes}
    assert all(stored[uid(node)] == revoked for node, revoked in outcomes) and len(stored) == len(outcomes) + 3
    assert max(collections.Counter(node["identity"] for node in nodes).values()) == 1
    assert sum(it.retries for it in callers) > 0

    def listed():
        bundle = json.loads((broker.identity.dir / "bundle.json").read_text())
        return set(bundle["regions"]["east"]["record"]["revoked"].get("nodes", ()))

    wait_until(lambda: listed() == {uid(node) for node, revoked in outcomes if revoked})
    connection = world.stomp(broker, doomed)
    east.revoke(doomed)
    assert connection.wait_closed(PATIENCE)
    client.send("/queue/T.acme.pulse", "last")
    assert client.receive().text == "last"
