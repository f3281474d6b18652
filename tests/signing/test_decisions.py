"""C, Java and Python give a broker's decision under tenant policy, and deny what their node cannot know."""

import contextlib
import ctypes

import pytest
import tenantry

from harness.processes import OUT

ACME = """
[groups.sensors]
write = ["/topic/readings.{agent}"]
[[share]]
with = ["globex"]
write = ["/queue/requests"]
"""
GLOBEX = """
[groups.default]
read = ["/queue/>"]
[[share]]
with = ["acme"]
read = ["/topic/prices"]
"""
HIDDEN = "is not told another tenant's policy"


def ask_python(asker, peer, action, destination):
    with tenantry.Node(asker.dir, refresh=False) as node:
        try:
            node.authorize(node.verify_chain((peer.dir / "cert.pem").read_text()), action, destination)
        except tenantry.DeniedError as denial:
            return str(denial)
    return "allowed"


def ask_c(asker, peer, action, destination):
    library, error = ctypes.CDLL(OUT / "libtenantry.so"), ctypes.c_void_p()
    library.tenantry_node_open.restype = library.tenantry_verify_chain.restype = ctypes.c_void_p
    library.tenantry_authorize.restype, library.tenantry_error_message.restype = ctypes.c_bool, ctypes.c_char_p
    no_thread = (ctypes.c_char_p * 2)(b"refresh", b"false")
    with contextlib.ExitStack() as handles:
        node = ctypes.c_void_p(library.tenantry_node_open(bytes(asker.dir), no_thread, ctypes.c_size_t(1), None))
        handles.callback(library.tenantry_node_free, node)
        verified = ctypes.c_void_p(library.tenantry_verify_chain(node, (peer.dir / "cert.pem").read_bytes(), None))
        handles.callback(library.tenantry_peer_free, verified)
        number = {"read": 1, "write": 2}[action]
        if library.tenantry_authorize(node, verified, number, destination.encode(), ctypes.byref(error)):
            return "allowed"
        handles.callback(library.tenantry_error_free, error)
        assert library.tenantry_error_code(error) == 13
        return library.tenantry_error_message(error).decode()


@pytest.fixture(params=["c", "java", "python"])
def ask(request, jvm):
    def ask_java(asker, peer, action, destination):
        question = {"peer": peer.dir / "cert.pem", "action": action.upper(), "destination": destination}
        return jvm().call("authorize", asker=asker.dir, **question)

    return {"c": ask_c, "java": ask_java, "python": ask_python}[request.param]


def test_a_node_answers_by_the_policy_that_it_holds(east, ask):
    agent, guest, root = east.enroll("acme"), east.enroll("globex"), east.enroll("cresco-system")
    broker = east.enroll("_broker")
    assert ask(agent, guest, "write", "T.globex.q") == "allowed"

    def refresh():
        for asker in (agent, root, broker):
            asker.refresh()

    east.apply({"acme": ACME, "globex": GLOBEX}, wait=False)
    sensor = east.enroll("acme", "s1", ["sensors"])
    refresh()
    # Each case has the answer of a node that holds every policy, and that of acme's agent if it differs.
    cases = [
        (sensor, "write", "/topic/T.acme.readings.s1", "allowed", None),
        (sensor, "write", "/topic/T.acme.readings.s2", "no right of the agent's groups", None),
        (agent, "read", "/topic/T.globex.prices", "allowed", None),
        (agent, "write", "/topic/T.globex.prices", "outside the tenant's subtree", None),
        (guest, "read", "T.acme.requests", "outside the tenant's subtree", None),
        (guest, "write", "T.acme.requests", "no right of the agent's groups", HIDDEN),
        (guest, "write", "T.globex.q", "no right of the agent's groups", HIDDEN),
        (guest, "read", "T.globex.q", "allowed", HIDDEN),
        (broker, "write", "T.acme.q", "allowed", None),
        (broker, "write", "T.globex.q", "allowed", HIDDEN),
    ]
    for *question, answer, agents_answer in cases:
        assert answer in ask(broker, *question) and answer in ask(root, *question), question
        assert (agents_answer or answer) in ask(agent, *question), question

    east.tenant("suspend", "globex", wait=False)
    refresh()
    assert "suspended" in ask(broker, guest, "read", "T.globex.q")
    assert HIDDEN in ask(agent, guest, "read", "T.globex.q")
