"""Enrols two agents, then signs and seals a message from one to the other.

Usage: python sign_and_seal.py FOLDER TOKEN, with a token from `tenantry token create --tenant acme --uses 2`.
"""

import sys
from pathlib import Path

import tenantry

folder, token = Path(sys.argv[1]), sys.argv[2]
for agent in ("alice", "bob"):
    tenantry.enroll(folder / agent, token, agent)

with tenantry.Node(folder / "alice") as alice, tenantry.Node(folder / "bob") as bob:
    orders = alice.identity.qualify("orders")
    signature = alice.sign(b"2 apples", orders)
    signer = bob.verify(b"2 apples", signature, orders)
    print(f"signed by {signer}")

    try:
        bob.verify(b"9 apples", signature, orders)
    except tenantry.VerificationError as error:
        print(f"altered: {error.kind}")

    # A verified signer is a recipient, so a reply needs no lookup.
    sealed = bob.seal(b"on their way", signer.inbox(), [signer])
    body, sender = alice.unseal(sealed, alice.identity.inbox())
    print(f"sealed by {sender}: {body.decode()}")
