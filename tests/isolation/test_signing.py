"""The JMS and STOMP helpers through a broker: every kind of body, and the name that a signature binds."""

import subprocess

import pytest
import tenantry
from tenantry.stomp import Client

from harness.jms import JAR, JAVAX_CLIENT, QUICK
from harness.processes import PATIENCE, ROOT

PLAIN = 'names = "plain"\n[groups.workers]\nread = ["/queue/*", "/topic/>"]\nwrite = ["/queue/*", "/topic/>"]\n'
ITEM = "12 crates é📦"
VALUES = f"String:{ITEM};null;Boolean:true;Byte:-1;Short:2;Character:c;Integer:3;Long:4;Float:0.5;Double:-0.0;[0, -1]"
ENTRIES = ", ".join(f"{at:x}={value}" for at, value in enumerate(VALUES.split(";")))
BODIES = {
    "text": f"text {ITEM}",
    "bytes": f"bytes {ITEM}",
    "map": f"map {{{ENTRIES}, nested={{list=[x, 1]}}}}",
    "stream": f"stream [{VALUES.replace(';', ', ')}]",
    # The last number counts deserialisations, and so shows that the zeros below can be told from one.
    "object": f"object {ITEM} 1",
    "none": "none",
    "empty text": "text ",
    "empty bytes": "bytes ",
    "empty map": "map {}",
    "empty stream": "stream []",
    "empty object": "object ",
}
REFUSALS = {
    **{f"altered {kind}": "bad_signature" for kind in ("text", "bytes", "map", "stream", "object", "none")},
    "garbled map": "bad_signature",
    "unsigned object": "malformed",
    "sealed by nobody": "malformed",
    "for another queue": "wrong_destination",
    "bytes as object": "bad_signature",
    "stream with a tail": "MessageEOFException",
}


def expected_from(sender):
    """For each case: how many objects the helper deserialised, and what the receiver got."""
    return {
        **{f"signed {kind}": ["0", str(sender), body, "null null true"] for kind, body in BODIES.items()},
        **{f"sealed {kind}": ["0", str(sender), body, "c1 7 true"] for kind, body in BODIES.items()},
        "signed map": ["0", str(sender), BODIES["map"].replace(ITEM, "é"), "null null true"],
        **{label: ["0", kind] for label, kind in REFUSALS.items()},
        "sealed bytes that hold an object": ["0", str(sender), "bytes of some length", "null null true"],
    }


@pytest.mark.only("activemq-6.2.7-jms")
def test_a_javax_and_a_jakarta_client_sign_and_seal_every_kind_of_body_for_each_other(world, site, owner):
    site.region.apply({owner: PLAIN})
    old, new = (site.identity(owner, agent, ["workers"]) for agent in ("javax", "jakarta"))
    source = (ROOT / "tests" / "signing" / "java" / "BodyKinds.java").read_text()
    source = source.replace("jakarta.jms", "javax.jms").replace("tenantry.jms.Messages", "tenantry.jms.javax.Messages")
    (world.dir / "BodyKinds.java").write_text(source)
    jars = ROOT / "build" / "activemq-6.2.7"
    jakarta = [next(jars.glob(f"{name}*.jar")) for name in ("activemq-client", "jakarta.jms", "hawtbuf", "slf4j-api")]

    def start(path, program, identity, url, *queues):
        command = ["java", *QUICK, "-cp", ":".join(map(str, [JAR, *path])), program, identity.dir, url, *queues]
        process = world.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8"))
        world.callback(process.kill)
        return process

    # Each has only its own JMS package. One uses plain names and compresses, and the other does neither.
    url, qualified = site.broker.url(), [f"T.{owner}.back", f"T.{owner}.forth"]
    javax = start(JAVAX_CLIENT, world.dir / "BodyKinds.java", old, f"{url}?jms.useCompression=true", "forth", "back")
    jakarta = start([ROOT / "build" / "java", *jakarta], "BodyKinds", new, url, *qualified)
    for receiver, sender in (javax, new), (jakarta, old):
        lines = [line.split("\t") for line in receiver.communicate(timeout=4 * PATIENCE)[0].splitlines()]
        assert {label: outcome for label, *outcome in lines} == expected_from(sender)
        assert receiver.returncode == 0


@pytest.fixture
def helper(world, site):
    def connect(tenant, **options):
        node = world.enter_context(tenantry.Node(site.identity(tenant, "w1", ["workers"]).dir))
        return node, world.enter_context(Client(node, "127.0.0.1", site.broker.stomp_port, timeout=PATIENCE, **options))

    return connect


@pytest.mark.only("activemq-6.2.7-stomp|standalone")
def test_a_plain_and_a_qualified_client_agree_and_no_signature_serves_another_tenant(world, site, helper, owner, guest):
    site.region.apply({owner: PLAIN, guest: PLAIN})
    (node, plain), (_, qualified) = helper(owner, plain_names=True), helper(owner)
    plain.subscribe("/queue/answers")
    qualified.subscribe(f"/queue/T.{owner}.orders")
    for seal_to in None, ["group:workers"]:
        plain.send("/queue/orders", b"order", seal_to=seal_to)
        assert qualified.receive(PATIENCE).body == b"order"
        qualified.send(f"/queue/T.{owner}.answers", b"answer", seal_to=seal_to)
        answer = plain.receive(PATIENCE)
        assert (answer.body, answer.destination) == (b"answer", f"/queue/T.{owner}.answers")
    plain.subscribe("/topic/news.>")
    qualified.send(f"/topic/T.{owner}.news.today", b"news")
    assert plain.receive(PATIENCE).destination == f"/topic/T.{owner}.news.today"

    other, carrier = helper(guest)[0], world.stomp(site.broker, site.identity(owner, "w1", ["workers"]))
    for signer, signed_for, kind in [
        (other, other.identity.signed_name("answers"), "wrong_destination"),
        (other, "answers", "wrong_destination"),
        (other, f"T.{owner}.answers", "denied"),
        (node, "answers", "wrong_destination"),
    ]:
        carrier.send("/queue/answers", b"x", headers={"tenantry_signature": signer.sign(b"x", signed_for)})
        with pytest.raises(tenantry.VerificationError) as caught:
            plain.receive(PATIENCE)
        assert caught.value.kind == kind

    # Without the option, the name is bound as it is given.
    qualified.subscribe("/queue/flat")
    carrier.send("/queue/flat", b"x", headers={"tenantry_signature": node.sign(b"x", "flat")})
    assert qualified.receive(PATIENCE).destination == "/queue/flat"
