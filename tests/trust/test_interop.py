"""Tenantry's certificates and routes, judged by programs that share no code with it."""

import base64
import json
import subprocess

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from harness.operator import refusal, request, status
from harness.processes import PATIENCE, Server, free_port, tenantry
from harness.trust import Region


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], capture_output=True, text=True)


def verifies(ca, identity, *flags):
    chain = identity.dir / "cert.pem"
    return openssl("verify", "-x509_strict", "-CAfile", ca, "-untrusted", chain, *flags, chain).returncode == 0


def enrol_by_hand(region, key):
    """Posts a request that asks for another subject, a host name and the CA bit."""
    token = region.token("--tenant", "acme").removeprefix("tenantry1_")
    secret = base64.urlsafe_b64encode(base64.urlsafe_b64decode(token + "==")[33:65]).rstrip(b"=").decode()
    csr = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=root,OU=west,O=cresco-system"))
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("mq.example")]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    body = {"secret": secret, "agent": "a1", "csr": csr.public_bytes(serialization.Encoding.PEM).decode()}
    code, reply = request(f"{region.url}/v1/enroll", "POST", json.dumps(body))
    return code, json.loads(reply)


def test_openssl_accepts_the_chain_strictly_and_only_a_broker_as_a_server(east):
    agent, broker = east.enroll("acme"), east.enroll("_broker")
    ca = agent.dir / "ca.pem"
    assert verifies(ca, agent, "-purpose", "sslclient")
    assert verifies(ca, broker, "-purpose", "sslserver", "-verify_ip", "127.0.0.1")
    assert not verifies(ca, agent, "-purpose", "sslserver")
    assert request(f"{east.url}/healthz", ca=ca) == (200, "ok\n")


def test_a_request_gets_neither_its_subject_nor_the_ca_bit(east):
    key = ec.generate_private_key(ec.SECP256R1())
    code, reply = enrol_by_hand(east, key)
    assert code == 200
    leaf = x509.load_der_x509_certificate(base64.b64decode(reply["leaf"]))
    subject = [(it.oid, it.value) for it in leaf.subject]
    assert subject[:3] == [
        (NameOID.COMMON_NAME, "a1"),
        (NameOID.ORGANIZATIONAL_UNIT_NAME, "east"),
        (NameOID.ORGANIZATION_NAME, "acme"),
    ]
    assert [oid for oid, _ in subject[3:]] == [NameOID.USER_ID]
    assert leaf.public_key() == key.public_key()
    extensions = {type(it.value): it.value for it in leaf.extensions}
    assert not extensions[x509.BasicConstraints].ca
    assert list(extensions[x509.ExtendedKeyUsage]) == [ExtendedKeyUsageOID.CLIENT_AUTH]
    assert list(extensions[x509.SubjectAlternativeName]) == [x509.UniformResourceIdentifier("spiffe://east/acme/a1")]

    signer = jwt.PyJWK(jwt.get_unverified_header(reply["update"])["jwk"])
    assert jwt.decode(reply["update"], signer, ["ES256"])["regions"][0]["region"] == "east"


def test_a_request_with_another_kind_of_key_is_told_the_curve_and_spends_nothing(east):
    for key in rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1()):
        code, reply = enrol_by_hand(east, key)
        assert code == 400 and "prime256v1" in reply["message"]
    assert len(json.loads(tenantry("token", "list", "--dir", east.dir, "--json"))) == 2


def test_bad_requests_get_a_quick_answer_that_names_the_cause(east):
    for route in "enroll", "renew", "bundle", "lookup", "hello":
        url = f"{east.url}/v1/{route}"
        for body in b"", b"{", b"\xff\xfe", b"a.b.c", b"[" * 65536:
            code, reply = request(url, "POST", body)
            assert (code, json.loads(reply)["error"]) == (400, "malformed")
        for size in 65537, 4 << 20:
            code, reply = request(url, "POST", b" " * size)
            assert code == 413 and "65536" in reply
    assert request(f"{east.url}/v1/sync", "POST")[0] == request(f"{east.url}/metrics")[0] == 404
    east.enroll("acme")


def test_pkcs8_and_sec1_keys_load_and_others_name_the_conversion(east, tmp_path):
    node = east.enroll("acme")
    key, original = node.dir / "key.pem", tmp_path / "original.pem"
    original.write_bytes(key.read_bytes())
    assert openssl("ec", "-in", original, "-out", key).returncode == 0
    assert "BEGIN EC PRIVATE KEY" in key.read_text()
    node.refresh("--renew")
    for command in (
        ["pkcs8", "-topk8", "-in", original, "-passout", "pass:secret"],
        ["ec", "-in", original, "-aes128", "-passout", "pass:secret"],
        ["ec", "-in", original, "-outform", "DER"],
        ["genpkey", "-algorithm", "ed25519"],
    ):
        assert openssl(*command, "-out", key).returncode == 0
        assert "openssl pkcs8 -topk8" in refusal("refresh", "--dir", node.dir)


def test_a_stock_client_that_trusts_only_the_root_accepts_an_endorsed_region(east, tmp_path):
    root, node = tmp_path / "root", east.enroll("acme")
    fingerprint = tenantry("root", "init", "--dir", root)
    assert "already holds" in refusal("root", "init", "--dir", root)
    assert status(root)["key"] == fingerprint
    assert not verifies(root / "root.pem", node)

    file, key = tmp_path / "east.pem", status(east.dir)["public_key"]
    file.write_text(tenantry("root", "certify", "--dir", root, "--region", "west", "--key", key, "--tenants", "acme"))
    assert "certify this one" in refusal("region", "set", "--dir", east.dir, "--endorsement", file)
    text = tenantry("root", "certify", "--dir", root, "--region", "east", "--key", key, "--tenants", "acme")
    file.write_bytes(f"\ufeffFor east:\n\n{text}\n".replace("\n", "\r\n").encode())
    east.run("set", "--endorsement", file)
    east.run("rotate", "--now")
    node.refresh()
    assert verifies(root / "root.pem", node) and verifies(node.dir / "ca.pem", node)


STOCK_CLIENT = """
public class Client {
    public static void main(String[] args) throws Exception {
        try (var body = new java.net.URI(args[0]).toURL().openStream()) {
            System.out.write(body.readAllBytes());
            System.out.flush();
        }
    }
}
"""


def test_an_export_is_key_store_and_trust_store_for_a_stock_java_client(east, world):
    agent, broker, port = east.enroll("acme", "a1"), east.enroll("_broker"), free_port()
    store, password = world.dir / "a1 é.p12", world.dir / "password"
    password.write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    for _ in range(2):
        tenantry("export", "--dir", agent.dir, "--out", store, "--password-file", password)
    assert store.stat().st_mode & 0o777 == 0o600
    assert pkcs12.load_key_and_certificates(store.read_bytes(), b"open sesame")[1] == agent.leaf()
    assert "not PKCS#12" in refusal("export", "--dir", agent.dir, "--out", agent.dir / "key.pem", "--password", "x")
    assert "ASCII" in refusal("export", "--dir", agent.dir, "--out", store, "--password", "sésame")

    files = ["-cert", "cert.pem", "-key", "key.pem", "-CAfile", "ca.pem"]
    command = ["openssl", "s_server", "-accept", f"127.0.0.1:{port}", "-www", "-Verify", "1", *files]
    world.own(Server(world.dir / "server")).spawn(command, "ACCEPT", cwd=broker.dir).ready()
    (world.dir / "Client.java").write_text(STOCK_CLIENT)
    store = store.rename(world.dir / "a1.p12")
    flags = [
        f"-Djavax.net.ssl.{kind}Store{it}" for kind in ("key", "trust") for it in (f"={store}", "Password=open sesame")
    ]
    java = ["java", "-XX:TieredStopAtLevel=1", *flags, "Client.java", f"https://127.0.0.1:{port}/"]
    done = subprocess.run(java, cwd=world.dir, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert "CN=a1, OU=east, O=acme" in done.stdout, done.stderr


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr notice;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate public.pem;
        ssl_certificate_key public.key;
        location / {{ proxy_pass https://127.0.0.1:{behind}; client_max_body_size 64m; }}
    }}
}}
"""


@pytest.fixture
def proxied(world):
    """A region behind nginx, and the environment in which nginx's CA is among the system roots."""
    region, behind = world.own(Region(world.dir / "east", "east", "--behind-proxy")), free_port()
    region.run("set", "--listen", f"127.0.0.1:{behind}")
    proxy = world.own(Server(world.dir / "nginx"))
    new = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "1"]
    ca, ca_key = proxy.dir / "ca.pem", proxy.dir / "ca.key"
    assert openssl(*new, "-subj", "/CN=Public CA", "-keyout", ca_key, "-out", ca).returncode == 0
    leaf = ["-subj", "/CN=proxy", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-keyout", proxy.dir / "public.key", "-out", proxy.dir / "public.pem"]
    assert openssl(*new, *leaf, "-CA", ca, "-CAkey", ca_key, *files).returncode == 0
    (proxy.dir / "nginx.conf").write_text(NGINX.format(port=region.url.rpartition(":")[2], behind=behind))
    proxy.spawn(["nginx", "-e", "stderr", "-p", proxy.dir, "-c", "nginx.conf"], "getrlimit").ready()
    return region.start(), proxy, str(ca)


def test_a_node_enrols_renews_and_rekeys_through_a_tls_terminating_proxy(proxied, monkeypatch, tmp_path):
    east, proxy, public_ca = proxied
    enrol = ["enroll", "--dir", tmp_path / "a1", "--agent", "a1", "--token"]
    assert "system roots" in refusal(*enrol, east.token("--tenant", "acme"))

    monkeypatch.setenv("SSL_CERT_FILE", public_ca)
    node = east.enroll("acme")
    first = node.leaf()
    node.refresh("--renew")
    node.refresh("--rekey")
    assert node.leaf().public_key() != first.public_key()
    assert (proxy.dir / "access.log").read_text().count("POST /v1/renew") == 2

    other = tmp_path / "other"
    tenantry("region", "init", "--dir", other, "--name", "east", "--url", east.url, "--behind-proxy")
    assert "is pinned" in refusal(*enrol, tenantry("token", "create", "--dir", other, "--tenant", "acme"))
    assert (proxy.dir / "access.log").read_text().count("POST /v1/enroll") == 1
    east.run("set", "--behind-proxy", "false")
    assert "--behind-proxy" in refusal(*enrol, east.token("--tenant", "acme"))
