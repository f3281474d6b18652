"""Every decision of the BlazingMQ plugin, through the C calls that the plugin makes, with no broker."""

import base64
import ctypes
import shutil
import time
from ctypes import POINTER, byref, c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

import pytest
import tenantry

from harness.blazingmq import AUDIENCE
from harness.operator import attempt
from harness.processes import OUT, wait_until
from harness.signing import Host, base64url, jose_sign

CLIENT, PEER, ADMIN, READ, WRITE = range(1, 6)
P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
ERROR = POINTER(c_void_p)
PROTOTYPES = {
    "bmq_open": (c_void_p, POINTER(c_char_p), c_size_t, c_bool, ERROR),
    "bmq_authenticate": (c_void_p, c_void_p, c_char_p, c_size_t, ERROR),
    "bmq_authorize": (c_bool, c_void_p, c_void_p, c_uint32, c_char_p, ERROR),
    "bmq_warning": (c_char_p, c_void_p, c_size_t),
    "bmq_free": (None, c_void_p),
    "bmq_session_principal": (c_char_p, c_void_p),
    "bmq_session_lifetime_ms": (c_uint64, c_void_p),
    "error_name": (c_char_p, c_void_p),
    "error_message": (c_char_p, c_void_p),
}


class Refused(Exception):
    pass


def c(name, *arguments):
    function = ctypes.CFUNCTYPE(*PROTOTYPES[name])((f"tenantry_{name}", ctypes.CDLL(OUT / "libtenantry.so")))
    if PROTOTYPES[name][-1] is not ERROR:
        return function(*arguments)
    error = c_void_p()
    if result := function(*arguments, byref(error)):
        return result
    raise Refused(f"{c('error_message', error).decode()} [{c('error_name', error).decode()}]")


class Gate:
    def __init__(self, admits_anonymous=False, **settings):
        texts = [str(it).encode() for pair in settings.items() if pair[1] is not None for it in pair]
        self.handle = c("bmq_open", (c_char_p * len(texts))(*texts), len(texts) // 2, admits_anonymous)

    def present(self, login):
        login = login.encode() if isinstance(login, str) else login
        return c("bmq_authenticate", self.handle, login, len(login))

    def log_in(self, node):
        return self.present(node.login(AUDIENCE))

    def allows(self, session, request, uri=""):
        return reason(c, "bmq_authorize", self.handle, session, request, uri.encode()) == ""

    def warnings(self):
        return b"\n".join(c("bmq_warning", self.handle, n) or b"" for n in range(9)).decode().strip()


def reason(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Refused as refusal:
        return str(refusal)
    return ""


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def open_gate(host):
    gates, directory = [], host.enroll("_broker", "bmq")

    def open_gate(**settings):
        gates.append(Gate(**{"identityDir": directory, "audience": AUDIENCE, "allowed_tenants": "acme", **settings}))
        return gates[-1]

    yield open_gate
    for gate in gates:
        c("bmq_free", gate.handle)


def test_a_session_has_the_principal_and_a_lifetime_within_the_leaf(host, open_gate):
    gate, node = open_gate(), host.node("acme", "a1")
    session = gate.log_in(node)
    assert (c("bmq_session_principal", session), c("bmq_session_lifetime_ms", session)) == (b"acme|east|a1", 60_000)
    assert c("bmq_session_lifetime_ms", open_gate(session_seconds=6).log_in(node)) == 6000
    assert 6000 <= c("bmq_session_lifetime_ms", gate.log_in(host.node("acme", "a2", lifetime=50))) < 50_000
    assert "s left; renew it" in reason(gate.log_in, host.node("acme", "a3", lifetime=6))
    assert gate.present(jose_sign(node.directory, "tenantry-login", aud=AUDIENCE) + "\n")


def test_bad_logins_are_refused_with_their_reason(host, open_gate, bad_logins):
    gate, node = open_gate(), host.node("acme", "a1")
    for login, words in bad_logins(node.directory):
        assert words in reason(gate.present, login)
    expiring = host.enroll("acme", "a2", lifetime=4)
    wait_until(lambda: "expired at" in reason(gate.present, jose_sign(expiring, "tenantry-login", aud=AUDIENCE)))
    assert gate.log_in(node)


def test_a_broker_whose_own_certificate_has_ended_admits_nobody(host, open_gate):
    gate, node = open_gate(identityDir=host.enroll("_broker", "brief", lifetime=4)), host.node("acme", "a1")
    assert "may have missed revocations" in wait_until(lambda: reason(gate.log_in, node))


def test_who_may_log_in(host, open_gate):
    nodes = [host.node(tenant, "n") for tenant in ("acme", "globex", "cresco-system", "_broker")]

    def admitted(**settings):
        return [node.identity.tenant for node in nodes if not reason(open_gate(**settings).log_in, node)]

    assert admitted() == ["acme", "cresco-system"]
    assert admitted(allowed_tenants="*") == ["acme", "globex", "cresco-system"]
    assert admitted(broker_superuser_tenants="globex") == ["acme", "globex"]
    assert admitted(broker_superuser_regions="west") == ["acme"]


def test_a_login_works_once_however_it_is_spelt(host, open_gate):
    node, gate, lenient = host.node("acme", "a1"), open_gate(), open_gate(single_use="false")
    login = node.login(AUDIENCE)
    signed, signature = login.rsplit(".", 1)
    signature = base64.urlsafe_b64decode(signature + "==")
    negated = P256_ORDER - int.from_bytes(signature[32:], "big")
    twin = f"{signed}.{base64url(signature[:32] + negated.to_bytes(32, 'big'))}"
    assert gate.present(login)
    for again in (login, f" {login}\n", twin):
        assert "already used" in reason(gate.present, again)
        assert lenient.present(again)
    early = jose_sign(node.directory, "tenantry-login", aud=AUDIENCE, iat=int(time.time()) - 10)
    assert "before this broker's start" in reason(open_gate().present, early)


def dated(node, offset):
    """A login from a client whose clock is `offset` seconds ahead."""
    return jose_sign(node.directory, "tenantry-login", aud=AUDIENCE, iat=int(time.time()) + offset)


def test_a_login_stays_used_after_a_restart(host, open_gate):
    node, gate = host.node("acme", "a1"), open_gate()
    used, unused = [node.login(AUDIENCE), dated(node, 50)], node.login(AUDIENCE)
    assert all(map(gate.present, used))
    made = int(time.time())
    wait_until(lambda: int(time.time()) > made)
    restarted = open_gate()
    assert all("already used" in reason(restarted.present, login) for login in used)
    assert restarted.present(unused), "a login from just before the restart, or from a slow clock, is still good"
    assert restarted.present(dated(node, 50))


def test_a_read_only_identity_needs_a_state_directory(host, open_gate, tmp_path):
    node, identity = host.node("acme", "a1"), host.enroll("_broker", "mounted")
    identity.chmod(0o500)
    forgetful = open_gate(identityDir=identity)
    assert forgetful.warnings().startswith("stateDir is not set") and forgetful.log_in(node)
    settings, login = {"identityDir": identity, "stateDir": tmp_path / "state"}, dated(node, 50)
    gate = open_gate(**settings)
    assert gate.warnings() == "" and gate.present(login)
    assert "already used" in reason(open_gate(**settings).present, login)


def test_a_journal_that_is_damaged_or_cannot_be_written_refuses_more(host, open_gate, tmp_path):
    node, journal = host.node("acme", "a1"), tmp_path / "state" / "used-logins"
    gate, login = open_gate(stateDir=journal.parent), dated(node, 50)
    assert gate.present(login)
    (journal / "horizon.json").write_text('{"version": 1, "horizon": 0}')
    assert open_gate(stateDir=journal.parent).present(dated(node, -10))
    for minute in journal.glob("*.jsonl"):
        minute.write_text(minute.read_text() + '\n{"tenant":"ac')
    restarted = open_gate(stateDir=journal.parent)
    assert "before this broker's start" in reason(restarted.present, dated(node, -10))
    assert "already used" in reason(restarted.present, login) and restarted.log_in(node)

    (journal / "horizon.json").write_text('{"version": 2}')
    assert "[unsupported_version]" in reason(open_gate, stateDir=journal.parent)
    shutil.rmtree(journal)
    assert "[io]" in reason(restarted.log_in, node)


def test_it_enrols_itself_and_learns_of_a_revocation(world, open_gate):
    region, token = world.region(), world.dir / "token"
    token.write_text(region.token("--broker", "--host", "127.0.0.1", "--agent", "bmq"))
    gate, victim = open_gate(identityDir=world.dir / "new", tokenFile=token), region.enroll("acme")
    node = tenantry.Node(victim.dir, refresh=False)
    assert gate.log_in(node)
    region.revoke(victim)
    assert "[revoked]" in wait_until(lambda: reason(gate.log_in, node))
    assert gate.log_in(tenantry.Node(region.enroll("acme").dir, refresh=False))


def test_a_suspended_or_removed_tenant_is_refused(world, open_gate):
    region = world.region()
    gate = open_gate(identityDir=region.enroll("_broker").dir, allowed_tenants="*")
    acme, globex = (tenantry.Node(region.enroll(tenant).dir, refresh=False) for tenant in ["acme", "globex"])
    for command, words in [("suspend", "is suspended"), ("resume", ""), ("remove --yes", "[revoked]")]:
        waited = attempt("tenant", *command.split(), "--dir", region.dir, "acme", "--wait", "60s")
        assert waited.returncode == 0 and "suspensions and removals, and no other part" in waited.stdout
        refusal = reason(gate.log_in, acme)
        assert words in refusal and bool(refusal) == bool(words)
        assert gate.log_in(globex)


# Whether a tenant, a superuser, a client without a login, and one under allow_anonymous may.
REQUESTS = [
    (CLIENT, "", "yy-y"),
    (PEER, "", "-y-y"),
    (ADMIN, "", "-y--"),
    (READ, "bmq://T.acme/orders", "yy-y"),
    (WRITE, "bmq://T.acme.~dv/orders", "yy-y"),
    (READ, "bmq://T.acme/east_a1?id=app", "yy-y"),
    (WRITE, "bmq://T.acme/east_a2", "yy-y"),
    (READ, "bmq://T.acme/east_a2", "-y-y"),
    (READ, "bmq://T.globex/orders", "-y-y"),
    (WRITE, "bmq://T.acme2/orders", "-y-y"),
    (WRITE, "bmq://T.acme.other/orders", "-y-y"),
    (WRITE, "bmq://t.acme/orders", "-y-y"),
    (WRITE, "bmq://other/T.acme.orders", "-y-y"),
    (WRITE, "T.acme.orders", "-y-y"),
    (0, "", "----"),
]


def test_what_each_kind_of_client_may_do(host, open_gate):
    gate, cluster = open_gate(), open_gate(admits_anonymous=True, allow_anonymous="true")
    tenant, superuser = (gate.log_in(host.node(name, "a1")) for name in ("acme", "cresco-system"))
    clients = [(gate, tenant), (gate, superuser), (gate, None), (cluster, None)]
    for request, uri, allowed in REQUESTS:
        answers = "".join("y" if asked.allows(session, request, uri) else "-" for asked, session in clients)
        assert answers == allowed, (request, uri)


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"admits_anonymous": True}, "admits anonymous clients"),
        ({"allowed_tenants": None}, "list the tenants"),
        ({"allowed_tenants": "acme globex"}, "not a tenant name"),
        ({"audience": " "}, "'audience'"),
        ({"identityDir": None}, "'identityDir'"),
        ({"identityDir": "/nonexistent"}, "tenantry enroll"),
        ({"identityDir": "~/bmq"}, "only a shell expands"),
        ({"allowed_tenants": "'*'"}, "remove them"),
        ({"identitydir": "x"}, "did you mean 'identityDir'"),
        ({"alowed_tenants": "acme"}, "did you mean 'allowed_tenants'"),
        ({"single_use": "no"}, "true or false"),
        ({"session_seconds": 5}, "from 6 to 3600"),
        ({"session_seconds": 3601}, "from 6 to 3600"),
    ],
)
def test_bad_settings_stop_the_start(open_gate, settings, words):
    assert words in reason(open_gate, **settings)


def test_each_relaxed_setting_gives_a_warning(open_gate):
    assert open_gate().warnings() == ""
    for name, value in [("single_use", "false"), ("allow_anonymous", "true"), ("allowed_tenants", "acme,globex")]:
        assert open_gate(**{name: value}).warnings().startswith(name)
