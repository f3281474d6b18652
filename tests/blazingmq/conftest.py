import time

import pytest
import tenantry

from harness.blazingmq import AUDIENCE
from harness.signing import Host, jose_sign


@pytest.fixture
def bad_logins(tmp_path):
    """Given a client's directory, each login that must be refused, and words of the reason."""

    def make(directory):
        node, now = tenantry.Node(directory, refresh=False), int(time.time())
        forged = {"directory": directory, "typ": "tenantry-login", "aud": AUDIENCE}
        return [
            (b"", "[malformed]"),
            (Host(tmp_path, "north").node("acme", "a1").login(AUDIENCE).encode(), "region 'north' is not trusted"),
            (Host(tmp_path / "impostor").node("acme", "a1").login(AUDIENCE).encode(), "no current CA of region"),
            (node.login("bmq-2").encode(), "is for audience 'bmq-2'"),
            (node.login("x\nforged line").encode(), r"'x\nforged line'"),
            (node.sign(b"", AUDIENCE).encode(), "[wrong_purpose]"),
            (jose_sign(**forged, iat=now - 600).encode(), "s old; make a new one"),
            (jose_sign(**forged, iat=now + 600).encode(), "[clock]"),
            (b"\xff\0" * 100, "the login is not text"),
            (bytes(range(256)) * 4096, "[too_large]"),
        ]

    return make
