"""Certificates from a company's own CA, beside enrolled agents."""

import json
import ssl
import subprocess
import time

import pytest
from broker.wire import Wire
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from harness.clients import Refused, denied
from harness.foreign_ca import DAY, ForeignCa, Issued
from harness.mqtt import Mqtt
from harness.operator import judgement, refusal
from harness.processes import PATIENCE, tenantry, wait_until
from harness.trust import Region
from harness.websocket import WebWire

both_brokers = pytest.mark.only("6.2.7|standalone")
once_on_each = pytest.mark.only("6.2.7|standalone", "stomp")


def attempt_to(connect):
    try:
        return connect()
    except (Refused, OSError):
        return None


def admits(broker, leaf):
    client = attempt_to(lambda: Wire(broker, leaf))
    if client:
        client.close()
    return bool(client)


def stamp(client, destination):
    client.subscribe(destination)
    client.send(destination, "there and back")
    return client.receive().stamps[0]


@pytest.fixture
def listed(world, site, owner, name):
    """Lists a new CA, and returns once the broker knows it. Its name starts with the test's."""

    def add(suffix="", tenant=owner, **options):
        ca = ForeignCa(world.dir, name + suffix, tenant, **options)
        ca.add(site.region)
        probe = ca.issue("probe")
        wait_until(lambda: admits(site.broker, probe), what="the broker to know the CA")
        return ca

    return add


def test_a_leaf_is_an_agent_of_the_cas_tenant_whatever_else_it_claims(site, dial, connect, listed, owner, name):
    ca, enrolled = listed(), site.identity("cresco-system", "operator", ["admins"]).leaf()
    groups = [it.value for it in enrolled.extensions if isinstance(it.value, x509.UnrecognizedExtension)]
    broker = x509.Name.from_rfc4514_string("CN=operator,OU=east,O=_broker")
    assert groups
    for leaf in ca.issue(enrolled.subject, extensions=groups), ca.issue(broker):
        client = dial(site.broker, leaf)
        assert stamp(client, f"/topic/T.{owner}.x") == f"{owner}|east_@{name}|operator"
        denied(client, write=["/queue/T.globex.x", "/queue/T.cresco-system.x"], read=["/topic/T.*.x"])
    stranger = ForeignCa(ca.dir, name, owner)
    with pytest.raises(Refused):
        dial(site.broker, stranger.issue("a1"))
    assert stamp(connect(owner), f"/topic/T.{owner}.x") == f"{owner}|east|a1"


@both_brokers
def test_one_common_name_shares_no_inbox_right_client_id_or_durable(site, dial, listed, owner, name):
    ours, other, news = listed(), listed("-b"), f"/topic/T.{owner}.news"
    rights = '["/topic/for.{agent}", "/topic/news"]'
    site.region.apply({owner: f'[groups.default]\nread = {rights}\nwrite = ["/topic/>", "/queue/>"]'})
    holders = [
        (site.identity(owner, "a1"), "east_a1", "a1"),
        (ours.issue("a1"), *[f"east_@{name}_a1"] * 2),
        (other.issue("a1"), *[f"east_@{name}-b_a1"] * 2),
        (ours.issue("a1.Order Service"), *[f"east_@{name}_a1~Order%20Service"] * 2),
    ]
    sender = dial(site.broker, site.identity(owner, "sender"))
    first = dial(site.broker, holders[0][0], client_id="same")
    first.subscribe(news, durable="same")
    first.close()
    sender.send(news, "for the enrolled agent", persistent=True)

    own_names = [[f"/queue/T.{owner}.{inbox}", f"/topic/T.{owner}.for.{agent}"] for _, inbox, agent in holders]
    clients = [dial(site.broker, identity, client_id="same") for identity, *_ in holders]
    for client, own in zip(clients, own_names):
        denied(client, read=[it for names in own_names if names != own for it in names])
        for destination in own:
            client.subscribe(destination)
            sender.send(destination, destination)
            assert client.receive().text == destination
    for client in reversed(clients):
        client.subscribe(news, durable="same")
    sender.send(news, "for all", persistent=True)
    assert [client.receive().text for client in clients] == ["for the enrolled agent", *["for all"] * 3]


@both_brokers
def test_a_request_is_answered_on_a_temporary_queue(site, dial, connect, listed, owner, name):
    asker, server = dial(site.broker, listed().issue("orders.example.com")), connect(owner)
    server.subscribe(f"/queue/T.{owner}.requests")
    asker.send(f"/queue/T.{owner}.requests", "question", reply_to=asker.temporary_queue())
    question = server.receive()
    assert question.stamps == (f"{owner}|east_@{name}|orders.example.com", owner)
    server.send(question.headers["reply-to"], "answer")
    assert asker.receive().text == "answer"


def test_a_request_and_its_answer_cross_a_link(world):
    east, ca = world.region(), ForeignCa(world.dir, "corp", "acme")
    ca.add(east)
    far, near = world.activemq(east).start(), world.standalone(east)
    near.uplink_to(far.stomp_port, outbound=["/queue/T.acme.up"], inbound=["/queue/T.acme.down"])
    near.start()
    leaf, agent = ca.issue("Order Service.1"), east.enroll("acme")
    for start, end, queue in (near, far, "/queue/T.acme.up"), (far, near, "/queue/T.acme.down"):
        asker, server = world.stomp(start, leaf), world.stomp(end, agent)
        server.subscribe(queue)
        asker.send(queue, "question", reply_to=asker.temporary_queue())
        question = server.receive()
        assert question.stamps == ("acme|east_@corp|Order%20Service.1", "acme")
        server.send(question.headers["reply-to"], "answer")
        assert asker.receive().text == "answer"


@once_on_each
def test_every_protocol_admits_a_leaf_until_it_is_revoked(world, site, kind, jvm, listed, owner, name):
    ca, broker, topic = listed(), site.broker, f"/topic/T.{owner}.x"
    leaf, reader = ca.issue("a1"), world.stomp(broker, site.identity(owner, "a1"))
    (leaf.dir / "ca.pem").write_bytes((broker.identity.dir / "ca.pem").read_bytes())
    reader.subscribe(topic)
    jms, stomp, web = world.jms(broker, leaf), world.stomp(broker, leaf), world.closing(WebWire(broker, leaf))
    mqtt = [world.closing(Mqtt(broker, leaf, it, connector=it)) for it in ("mqtt+ssl", "wss")]
    enrolled = world.closing(Mqtt(broker, site.identity(owner, "a1"), "mqtt+ssl"))
    sends = [lambda it=it: it.send(topic, "x") for it in (jms, stomp, web)]
    sends += [lambda it=it: it.publish(f"T/{owner}/x", "x") for it in mqtt]
    if kind != "standalone":
        request = {"port": broker.ports["amqp+ssl"], "address": f"topic://T.{owner}.x", "text": "x", "properties": {}}
        sends.append(lambda: jvm().call("amqp", identity=leaf.dir, **request))
    for send in sends:
        send()
        assert reader.receive().stamps == (f"{owner}|east_@{name}|a1", owner)
    assert not mqtt[0].subscribe("T/globex/x")

    ca.run(site.region, "revoke", "--agent", "a1")
    assert all(client.wait_closed(PATIENCE) for client in (jms, stomp, *mqtt))
    with pytest.raises(Refused):
        web.receive()
    enrolled.publish(f"T/{owner}/x", "x")
    assert reader.receive().stamps == (f"{owner}|east|a1", owner)


@once_on_each
def test_keys_signatures_and_usages(world, site, listed, owner):
    strong, weak = (rsa.generate_private_key(65537, bits) for bits in (2048, 1024))
    p384, sha384 = ec.generate_private_key(ec.SECP384R1()), hashes.SHA384()
    root = ForeignCa(world.dir, "root", owner)
    for level in range(3):
        root = ForeignCa(world.dir, f"level-{level}", owner, parent=root)
    deep, by_rsa = listed("-deep", key=p384, parent=root, algorithm=sha384), listed("-rsa", key=strong)
    client, server = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
    good = [deep.issue("a", strong), by_rsa.issue("a", ec.generate_private_key(ec.SECP384R1()))]
    good.append(by_rsa.issue("a", extensions=[x509.ExtendedKeyUsage([server, client])]))
    by_rsa.signing = {"algorithm": sha384, "rsa_padding": padding.PSS(padding.MGF1(sha384), sha384.digest_size)}
    good.append(by_rsa.issue("a"))
    assert [admits(site.broker, leaf) for leaf in good] == [True] * len(good)

    bad = {
        "a key of another type": deep.issue("a", ed25519.Ed25519PrivateKey.generate()),
        "for servers": deep.issue("a", extensions=[x509.ExtendedKeyUsage([server])]),
        "a CA": deep.issue("a", extensions=[x509.BasicConstraints(ca=True, path_length=0)]),
        "two names": deep.issue(x509.Name.from_rfc4514_string("CN=a,CN=b")),
        "no name": deep.issue(x509.Name.from_rfc4514_string("O=a")),
        "expired": deep.issue("a", start=-DAY, end=-60),
        "not yet valid": deep.issue("a", start=3600),
        "of the CA above": root.issue("a"),
        "of a CA below": ForeignCa(world.dir, "below", owner, parent=deep).issue("a"),
    }
    assert [why for why, leaf in bad.items() if admits(site.broker, leaf)] == []
    # Python does not present a key this weak, so the broker's own check is asked directly.
    assert [judgement(site.broker.identity, deep.issue("a", key)) for key in (strong, weak)] == ["allowed", "chain"]


@once_on_each
def test_each_way_to_revoke_closes_only_its_connections_and_none_is_taken_back(world, site, listed):
    ca, region = listed(), site.region
    leaves = [ca.issue(it) for it in ("a", "a", "a", "a", "Order Service", "a")]
    clients = [world.stomp(site.broker, leaf) for leaf in leaves]
    steps = [
        lambda: ca.add(region, crl=ca.crl(leaves[0])),
        lambda: ca.add(region, crl=ca.crl(leaves[1], encoding=Encoding.DER)),
        lambda: ca.run(region, "revoke", "--serial", leaves[2].certificate.serial_number.to_bytes(20, "big").hex(":")),
        lambda: ca.run(region, "revoke", "--cert", leaves[3].pem),
        lambda: ca.run(region, "revoke", "--agent", "Order Service"),
        lambda: ca.run(region, "remove"),
    ]
    for step, client in zip(steps, clients):
        client.send(f"/topic/T.{ca.tenant}.x", "still here")
        step()
        assert client.wait_closed(PATIENCE)
    assert not admits(site.broker, leaves[-1])
    ca.add(region, crl=ca.crl())
    wait_until(lambda: admits(site.broker, leaves[-1]))
    assert not any(admits(site.broker, leaf) for leaf in [*leaves[:-1], ca.issue("Order Service")])
    assert judgement(site.broker.identity, leaves[0]) == "revocation"


@once_on_each
def test_a_connection_closes_when_its_leaf_expires(world, site, listed):
    ca = listed()
    short = ca.issue("a1", end=2)
    doomed, renewed = world.stomp(site.broker, short), world.stomp(site.broker, ca.issue("a1"))
    assert doomed.wait_closed(PATIENCE)
    assert time.time() >= short.certificate.not_valid_after_utc.timestamp()
    renewed.send(f"/topic/T.{ca.tenant}.x", "still here")


@once_on_each
def test_a_tenants_suspension_revocation_and_removal_reach_its_cas(world, site, listed, owner, guest):
    ca, bystander, region = listed(), listed("-b", guest).issue("a1"), site.region
    leaf = ca.issue("a1")

    def revoke_all():
        command = ["revoke", "--dir", region.dir, "--tenant", owner, "--all"]
        assert tenantry(*command, "--dry-run").count("would revoke the foreign CA") == 1
        assert tenantry(*command).count("revoked the foreign CA") == 1

    for end, undo in [
        (lambda: region.tenant("suspend", owner), lambda: region.tenant("resume", owner)),
        (revoke_all, lambda: ca.add(region)),
        (lambda: region.tenant("remove", owner, "--yes"), lambda: None),
    ]:
        client = wait_until(lambda: attempt_to(lambda: world.stomp(site.broker, leaf)))
        end()
        assert client.wait_closed(PATIENCE) and not admits(site.broker, leaf)
        undo()
    assert "was removed" in refusal(*ca.adding(region))
    region.apply({owner: ""})
    assert not admits(site.broker, leaf) and admits(site.broker, bystander)


@once_on_each
def test_a_superuser_tenants_ca_makes_no_superuser(world, site, connect, listed, owner, name):
    client = world.stomp(site.broker, listed(tenant="cresco-system").issue("a1"))
    assert stamp(client, f"/topic/T.cresco-system.{name}") == f"cresco-system|east_@{name}|a1"
    denied(client, write=[f"/queue/T.{owner}.x"], read=["/topic/T.*.x"])
    connect("cresco-system").send(f"/queue/T.{owner}.x", "a superuser's")


def test_files_as_openssl_and_editors_make_them_and_what_is_refused(world):
    east, west = (Region(world.dir / it, it) for it in ("east", "west"))
    broker = world.own(east).start().enroll("_broker")

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=world.dir, check=True, capture_output=True)

    openssl("req -x509 -newkey rsa:2048 -nodes -keyout ca.key -subj /CN=Corp -out ca.pem")
    leaf = "-subj /CN=orders.example.com -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key -out cert.pem"
    openssl(f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem {leaf}")
    openssl("x509 -in ca.pem -text -out saved.pem")
    saved, ca = world.dir / "saved.pem", ForeignCa(world.dir, "corp", "acme")
    saved.write_bytes(f"\ufeff{saved.read_text()}".replace("\n", "\r\n").encode())
    assert "acme|east_@corp|" in ca.add(east, cert=saved)
    broker.refresh()
    assert judgement(broker, Issued(world.dir, None, "acme")) == "allowed"

    weak = ForeignCa(world.dir, "weak", "acme", rsa.generate_private_key(65537, 1024))
    lab, namesake = (ForeignCa(world.dir, "lab", "acme") for _ in range(2))
    for arguments, message in [
        (ca.adding(east), "already listed as 'corp'"),
        (ca.adding(east, cert=saved, name="again"), "already bound to tenant 'acme'"),
        (ca.adding(east, cert=saved, tenant="globex"), "already bound to tenant 'acme'"),
        (lab.adding(east, cert=broker.dir / "ca.pem"), "a Tenantry region's"),
        (lab.adding(west, cert=broker.dir / "ca.pem"), "a Tenantry region's"),
        (lab.adding(east, cert=lab.issue("a1").pem), "is not a CA's"),
        (lab.adding(east, cert=world.dir / "ca.key"), "BEGIN CERTIFICATE"),
        (weak.adding(east), "too weak"),
        (lab.adding(east, crl=ca.crl()), "was not issued by"),
        (lab.adding(east, crl=namesake.crl()), "the CRL's signature"),
        (lab.adding(east, crl=lab.pem), "not a CRL"),
        (["ca", "revoke", "--dir", east.dir, "--name", "corp", "--cert", lab.issue("a1").pem], "did not sign"),
        (["ca", "remove", "--dir", east.dir, "lab"], "no CA is listed"),
    ]:
        assert message in refusal(*arguments)

    issuing = ForeignCa(world.dir, "issuing", "globex", parent=lab)
    issuing.pem.write_bytes(issuing.chain)
    issuing.add(east, crl=issuing.crl(issuing.issue("a1")))
    tenantry("ca", "remove", "--dir", east.dir, "corp")
    [row] = json.loads(tenantry("ca", "list", "--dir", east.dir, "--json"))
    assert (row["name"], row["tenant"], len(row["revoked_serials"])) == ("issuing", "globex", 1)
    assert "CN=issuing" in row["subject"] and "globex|east_@issuing|" in tenantry("ca", "list", "--dir", east.dir)


def test_a_restore_brings_back_no_removed_ca_and_no_revoked_certificate(world):
    east = world.region()
    witness, backup = east.enroll("_broker"), world.dir / "east.backup"
    kept, removed, added = (ForeignCa(world.dir, it, "acme") for it in ("kept", "removed", "added"))
    ended = ForeignCa(world.dir, "ended", "globex")
    before, since, good = (kept.issue("a1") for _ in range(3))
    east.enroll("globex")
    for ca in kept, removed:
        ca.add(east)
    east.run("backup", backup)
    kept.run(east, "revoke", "--cert", before.pem)
    removed.run(east, "remove")
    for ca in added, ended:
        ca.add(east)
    witness.refresh()

    east.kill()
    east.dir.rename(world.dir / "lost")
    east.run("restore", backup)
    kept.run(east, "revoke", "--cert", since.pem)
    tenantry("revoke", "--dir", east.dir, "--tenant", "globex", "--all")
    east.run("resume", "--from", witness.dir)
    newcomer = east.start().enroll("_broker")
    witness.refresh()
    assert [it["name"] for it in json.loads(tenantry("ca", "list", "--dir", east.dir, "--json"))] == ["added", "kept"]
    leaves = [good, added.issue("a1"), before, since, removed.issue("a1"), ended.issue("a1")]
    for broker in witness, newcomer:
        assert [judgement(broker, leaf) == "allowed" for leaf in leaves] == [True] * 2 + [False] * 4


@once_on_each
def test_a_region_under_a_listed_root_keeps_its_leaves_and_its_brokers_present_the_chain(world, kind, protocol):
    east, root = world.region(), ForeignCa(world.dir, "root", "globex", rsa.generate_private_key(65537, 2048))
    request, adopted = x509.load_pem_x509_csr(east.run("csr").encode()), root.dir / "cert.pem"
    certificate = root.certify_ca(request.subject, request.public_key())
    adopted.write_bytes(certificate.public_bytes(Encoding.PEM))
    east.run("adopt", adopted)
    root.add(east)
    assert "a Tenantry region's" in refusal(*root.adding(east, name="region", cert=adopted))
    broker = (world.standalone if kind == "standalone" else world.activemq)(east).start()
    agent, revoked, foreign = east.enroll("acme"), east.enroll("acme"), root.issue("a1")

    with pytest.raises(ssl.SSLCertVerificationError):
        Wire(broker, agent, ca=ForeignCa(world.dir, "other", "acme").pem)
    for dial in world.stomp, world.jms:
        assert stamp(dial(broker, agent, ca=root.pem), "/topic/T.acme.x") == str(agent)
        assert stamp(dial(broker, foreign, ca=root.pem), "/topic/T.globex.x") == "globex|east_@root|a1"
    assert stamp(world.jms(broker, agent), "/topic/T.acme.x") == str(agent)
    east.revoke(revoked)
    wait_until(lambda: not admits(broker, revoked))
    assert judgement(broker.identity, Issued(root.dir, certificate, "globex")) == "chain"

    tenantry("export", "--dir", agent.dir, "--out", world.dir / "agent.p12", "--password", "secret")
    assert certificate in pkcs12.load_key_and_certificates((world.dir / "agent.p12").read_bytes(), b"secret")[2]
