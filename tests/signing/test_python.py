import array
import json
import logging
import mmap
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
import tenantry

from harness.processes import ROOT, wait_until
from harness.signing import VECTORS, Host, certificate, expected, run, sha256

DEST = "T.acme.orders"


def kind_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except tenantry.Error as error:
        return error.kind
    return None


def replay(node, case):
    dest, max_age = case["dest"], case.get("max_age")
    if case["op"] == "verify":
        return node.verify(bytes.fromhex(case["body"]), case["signature"], dest, max_age=max_age)
    if case["op"] == "unseal":
        body, signer = node.unseal(bytes.fromhex(case["sealed"]), dest, max_age=max_age)
        assert body.hex() == case["body"]
        return signer
    peer = node.verify_chain(case["certificate"])
    node.authorize(peer, case["action"], dest)
    return peer


def test_the_vectors(vector_directory):
    node, outcomes = tenantry.Node(vector_directory, refresh=False), {}
    for case in VECTORS["cases"]:
        try:
            outcomes[case["name"]] = str(replay(node, case))
        except tenantry.VerificationError as error:
            outcomes[case["name"]] = error.kind
    assert outcomes == {case["name"]: expected(case) for case in VECTORS["cases"]}


def test_the_example(tmp_path, east):
    token = east.token("--tenant", "acme", "--uses", "2")
    assert run(sys.executable, ROOT / "ffi-python" / "examples" / "sign_and_seal.py", tmp_path, token).splitlines() == [
        "signed by acme|east|alice",
        "altered: bad_signature",
        "sealed by acme|east|bob: on their way",
    ]


def test_a_signer_is_an_identity_with_more(a1, a2):
    signer = a2.verify_digest(sha256(b"x"), a1.sign(b"x", DEST), DEST)
    assert (signer.tenant, signer.region, signer.agent, repr(signer)) == ("acme", "east", "a1", "<Signer acme|east|a1>")
    assert {signer} == {a1.identity} == {tenantry.Identity("acme|east|a1")} != {a2.identity}
    assert (signer.qualify("orders"), signer.inbox()) == (DEST, "T.acme.east_a1")
    assert (signer.certificate, signer.uid) == (a1.certificate, a2.verify_chain(a1.certificate).uid)
    for proof in (tenantry.Peer, tenantry.Signer):
        with pytest.raises(TypeError):
            proof("acme|east|a1")
    with pytest.raises(TypeError):
        a2.authorize(a1.identity, "read", DEST)


def test_any_buffer_is_a_body_and_text_is_not(a1, a2):
    mapped = mmap.mmap(-1, 4)
    mapped.write(b"abcd")
    buffers = [bytearray(b"abcd"), memoryview(b"a.b.c.d.")[::2], array.array("H", b"abcd"), mapped]
    for buffer, signature in zip(buffers, a1.sign_batch(iter(buffers), DEST)):
        assert a2.verify(b"abcd", signature, DEST) == a2.verify(buffer, a1.sign(buffer, DEST), DEST) == a1.identity
        assert a2.unseal(bytearray(a1.seal(buffer, DEST, [a2.certificate.encode()])), DEST)[0] == b"abcd"
    for mistake in (
        lambda: a1.sign("text", DEST),
        lambda: a1.seal(b"", DEST, "east/a2"),
        lambda: a1.sign(4, DEST),
        lambda: a1.sign_batch(b"abcd", DEST),
    ):
        with pytest.raises(TypeError):
            mistake()


def test_each_error_has_its_class_and_survives_pickling(tmp_path, a1):
    peer = a1.verify_chain(a1.certificate)
    for call, error_class, words in [
        (lambda: a1.sign(b"", ""), ValueError, "destination is empty"),
        (lambda: a1.sign_digest(sha256(b"").hex().encode(), DEST), tenantry.InvalidArgumentError, "hexdigest"),
        (lambda: a1.seal(b"", DEST, ["a2"]), tenantry.InvalidArgumentError, "region/agent"),
        (lambda: a1.seal(b"", DEST, ["east/a2"]), tenantry.InvalidArgumentError, "give the certificate"),
        (lambda: a1.authorize(peer, "drain", DEST), tenantry.InvalidArgumentError, "'read' or 'write'"),
        (lambda: a1.authorize(peer, "read", "T.x.y"), tenantry.DeniedError, r"DENY READ 'T.x.y' for acme\|east\|a1"),
        (lambda: a1.verify(b"", "x" * 20_000, DEST), tenantry.VerificationError, "limit is 16384"),
        (lambda: tenantry.Node(tmp_path / "none"), tenantry.StorageError, "enroll"),
        (lambda: tenantry.Node(a1.directory, settings={"tenant_namespaceing": "0"}), ValueError, "did you mean"),
    ]:
        with pytest.raises(error_class, match=words) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, tenantry.Error) and (copy.kind, str(copy)) == (caught.value.kind, str(caught.value))


def test_a_token_in_place_of_the_name_is_not_echoed(tmp_path, east):
    token = east.token("--tenant", "acme")
    with pytest.raises(tenantry.Error, match="no token was found"):
        tenantry.enroll(tmp_path / "a1", "a1", token)
    assert tenantry.enroll(tmp_path / "a1", token, "a1").agent == "a1"


def test_settings_say_who_is_a_superuser(host, a1):
    signature = host.node("ops", "root").sign(b"", DEST)
    assert kind_of(a1.verify, b"", signature, DEST) == "denied"
    lenient = tenantry.Node(a1.directory, settings={"broker_superuser_tenants": "ops"})
    assert lenient.verify(b"", signature, DEST).tenant == "ops"


def test_closing_under_other_threads_raises_and_does_not_crash(a1):
    signed = threading.Semaphore(0)

    def sign_until_closed():
        while (kind := kind_of(a1.sign, bytes(100_000), DEST)) is None:
            signed.release()
        return kind

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(sign_until_closed) for _ in range(8)]
        assert all(signed.acquire(timeout=60) for _ in range(50))
        a1.close()
        a1.close()
        assert {worker.result() for worker in workers} == {"invalid_argument"}


def test_the_gil_is_released_for_a_large_body_only(a1):
    """With switching turned off, another thread runs only when a call lets go of the GIL."""
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: go.wait() and ran.append(True))
    thread.start()
    a1.sign(b"passes on any waiting log line", DEST)
    small, large = bytes(1024), bytes(1 << 20)
    sys.setswitchinterval(1000)
    try:
        go.set()
        for _ in range(200):
            a1.sign(small, DEST)
        assert not ran
        assert any(a1.sign(large, DEST) and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_log_lines_reach_the_logging_module(a1, caplog):
    (a1.directory / "bundle.json").unlink()
    with caplog.at_level(logging.WARNING, "tenantry"):
        wait_until(lambda: tenantry.Node(a1.directory, refresh=False) and "bundle.json is missing" in caplog.text)


def test_a_host_program_renews_and_revokes_its_nodes(host, a1, a2):
    signature, sealed, first = a1.sign(b"", DEST), a1.seal(b"early", DEST, [a2.certificate]), a2.certificate
    host.ca = tenantry.CertificateAuthority.from_pem("east", host.ca.to_pem())
    host.enroll("acme", "a2")
    wait_until(lambda: a2.certificate != first)
    a2.check_health()
    body, signer = a2.unseal(sealed, DEST)
    assert (body, kind_of(a2.verify, b"", signature, DEST)) == (b"early", None)

    tenantry.install(a2.directory, bundle=host.ca.bundle(revoked=[signer.uid]))
    wait_until(lambda: kind_of(a2.verify, b"", signature, DEST) == "revoked")
    assert kind_of(a2.authorize, signer, "read", DEST) == "revoked"
    assert kind_of(tenantry.install, a2.directory, bundle=host.ca.bundle()) == "replayed"


def test_a_node_whose_own_certificate_has_ended_judges_nobody_until_it_renews(host, a1):
    node, signature = host.node("acme", "brief", lifetime=4), a1.sign(b"", DEST)
    sealed = host.node("acme", "a3").seal(b"", DEST, [a1.certificate])
    wait_until(lambda: kind_of(node.verify, b"", signature, DEST) == "expired")
    assert kind_of(node.unseal, sealed, DEST) == kind_of(node.verify_chain, a1.certificate) == "expired"
    host.enroll("acme", "brief")
    wait_until(lambda: kind_of(node.verify, b"", signature, DEST) is None)


def test_install_refuses_what_would_break_a_directory_and_changes_nothing(tmp_path, host, a1, a2, east):
    stale = host.ca.bundle()
    wait_until(lambda: json.loads(host.ca.bundle())["cursor"] > json.loads(stale)["cursor"])
    newer = host.ca.bundle()
    tenantry.install(a1.directory, bundle=newer)
    before = {path: path.read_bytes() for path in a1.directory.iterdir()}
    assert kind_of(tenantry.install, a1.directory, bundle=stale) == "replayed"
    assert kind_of(tenantry.install, a1.directory, bundle=Host(tmp_path).ca.bundle()) == "untrusted"
    assert kind_of(tenantry.install, a1.directory, bundle=newer, certificate=a2.certificate) == "invalid_argument"
    renamed = tenantry.CertificateAuthority.from_pem("west", host.ca.to_pem())
    assert kind_of(tenantry.install, a1.directory, bundle=renamed.bundle()) == "untrusted"
    assert kind_of(tenantry.install, a1.directory, bundle="{") == "malformed"
    assert {path: path.read_bytes() for path in a1.directory.iterdir()} == before
    assert kind_of(tenantry.certificate_request, east.enroll("acme").dir) == "invalid_argument"


def test_a_host_ca_issues_only_what_its_region_may(tmp_path, host):
    request = tenantry.certificate_request(tmp_path / "new")
    assert kind_of(host.ca.issue, request, "_broker|east|mq", hosts=["localhost"]) is None
    assert kind_of(host.ca.issue, request, "acme|west|a1") == "out_of_scope"
    assert kind_of(host.ca.issue, request, "_authority|east|east") == "invalid_argument"
    assert kind_of(host.ca.issue, request, "acme|east|a1", hosts=["localhost"]) == "invalid_argument"
    assert kind_of(host.ca.issue, request, "acme|east|a1", lifetime=0) == "invalid_argument"


def test_a_ticket_is_a_jws_with_the_terms_that_it_was_given(a1):
    def claims(ticket):
        key = certificate(a1.directory).public_key()
        return jwt.decode(ticket.removeprefix("tenantry_ticket_"), key, ["ES256"], audience="acme")

    given = claims(a1.ticket("alice", groups=["viewers"], ttl=60))
    assert (given["sub"], given["groups"], given["exp"] - given["iat"]) == ("alice", ["viewers"], 60)
    assert claims(a1.ticket())["sub"] != claims(a1.ticket())["sub"]
    assert kind_of(a1.ticket, "alice", ttl=3601) == kind_of(a1.ticket, "a|b") == "invalid_argument"
