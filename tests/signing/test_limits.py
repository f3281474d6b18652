"""Python's calls with arguments far past their limits, in a process that has little memory."""

import sys

import pytest

from harness.signing import run

PROGRAM = """
import itertools, mmap, resource, sys, tenantry

node, DEST = tenantry.Node(sys.argv[1], refresh=False), "T.acme.orders"
ca, request = tenantry.CertificateAuthority.generate("east"), tenantry.certificate_request(sys.argv[2])
pem, text, huge = node.certificate, "x" * (16 << 20), mmap.mmap(-1, 4 << 30, prot=mmap.PROT_READ)
resource.setrlimit(resource.RLIMIT_DATA, (160 << 20, 160 << 20))
try:
    eval(sys.argv[3])
except tenantry.Error as error:
    print(error.kind, error)
except TypeError:
    print("TypeError")
"""


@pytest.mark.parametrize(
    "call, limit",
    [
        ("node.sign(b'', text)", 1024),
        ("node.sign_batch(itertools.repeat(b''), DEST)", 65536),
        ("node.verify(b'', text, DEST)", 16384),
        ("node.seal(huge, DEST, [pem])", 1 << 30),
        ("node.seal(b'', DEST, [pem] * 1_000_000)", 1024),
        ("node.seal(b'', DEST, range(1 << 40))", 1024),
        ("node.unseal(huge, DEST)", (1 << 30) + (1 << 20)),
        ("node.login(text)", 255),
        ("node.verify_chain(pem * 5)", 4),
        ("node.verify_chain(huge)", 64 << 20),
        ("ca.issue(request + ' ' * 20_000, 'acme|east|a1')", 16384),
        ("ca.issue(request, '_broker|east|mq', hosts=['mq'] * 100_000)", 32),
        ("tenantry.install(node.directory, bundle=huge)", 64 << 20),
    ],
)
def test_a_call_far_past_its_limit_names_the_limit(tmp_path, a1, call, limit):
    kind, *words = run(sys.executable, "-c", PROGRAM, a1.directory, tmp_path / "new", call).split()
    assert kind == "too_large" and str(limit) in words


@pytest.mark.parametrize(
    "call",
    [
        "ca.bundle(revoked=range(1 << 40))",
        "ca.issue(request, '_broker|east|mq', hosts='mq')",
        "node.sign_batch(range(1 << 40), DEST)",
    ],
)
def test_what_is_no_list_of_the_right_type_raises_whatever_its_length(tmp_path, a1, call):
    assert run(sys.executable, "-c", PROGRAM, a1.directory, tmp_path / "new", call) == "TypeError\n"


def test_the_largest_batch(a1):
    signatures = a1.sign_batch((b"%d" % number for number in range(65536)), "orders")
    assert a1.verify(b"65535", signatures[-1], "orders") == a1.identity
