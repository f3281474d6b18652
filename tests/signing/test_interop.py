"""docs/formats.md, implemented again with PyJWT, pyhpke and cryptography. Tenantry and this must agree both ways."""

import base64
import os

import jwt
import pytest
import tenantry
from cryptography import x509
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID
from pyhpke import AEADId, CipherSuite, KDFId, KEMId, KEMKey

from harness.signing import base64url, certificate, jose_sign, private_key, sha256

DEST = "T.acme.orders"
BODY = b"\0binary\xff body"
MAGIC = bytes.fromhex("89544E53 01")
HPKE = CipherSuite.new(KEMId(0x0010), KDFId(0x0001), AEADId(0x0002))


def jose_verify(statement, typ, trusting, **options):
    header = jwt.get_unverified_header(statement)
    leaf = x509.load_der_x509_certificate(base64.b64decode(header["x5c"][0]))
    leaf.verify_directly_issued_by(certificate(trusting.directory, "ca.pem"))
    assert header["typ"] == typ
    return leaf, jwt.decode(statement, leaf.public_key(), ["ES256"], **options)


def fingerprint(key):
    return sha256(key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint))


def context(sender):
    oids = (NameOID.ORGANIZATION_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.COMMON_NAME)
    identity = "|".join(sender.subject.get_attributes_for_oid(oid)[0].value for oid in oids)
    return sha256(f"tenantry-seal\0{identity}\0{fingerprint(sender.public_key()).hex()}\0{DEST}".encode())


def counted(data, size):
    end = 2 + int.from_bytes(data[:2], "big") * size
    return data[2:end], data[end:]


def test_pyjwt_verifies_our_signature_and_login(a1, a2):
    _, claims = jose_verify(a1.sign(BODY, f"/queue/{DEST}"), "tenantry-msg", a2)
    assert (claims["sha256"], claims["dest"]) == (base64url(sha256(BODY)), DEST)
    _, claims = jose_verify(a1.login("mq-1"), "tenantry-login", a2, audience="mq-1")
    assert set(claims) == {"aud", "iat", "jti"}


def test_we_verify_a_signature_of_pyjwt(a1, a2):
    def verify(header=None):
        claims = {"sha256": base64url(sha256(BODY)), "dest": DEST, "jti": "theirs", "more": 1}
        return a2.verify(BODY, jose_sign(a1.directory, "tenantry-msg", header, **claims), DEST)

    assert (verify(), verify({"kid": "ignored"}).message_id) == (a1.identity, "theirs")
    with pytest.raises(tenantry.VerificationError, match="critical"):
        verify({"crit": ["exp"], "exp": 1})


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 7, 8, 13])
def test_a_batch_verifies_by_the_format_page(a1, a2, count):
    bodies = [bytes([n]) * n for n in range(count)]
    for position, (body, signature) in enumerate(zip(bodies, a1.sign_batch(bodies, DEST))):
        statement, index, proof = signature.split("~")
        _, claims = jose_verify(statement, "tenantry-batch", a2)
        assert (int(index), claims["count"]) == (position, count)
        assert a2.verify(body, signature, DEST).message_id == f"{claims['jti']}.{index}"
        node, index, width, proof = sha256(body), int(index), count, base64.urlsafe_b64decode(proof + "==")
        while width > 1:
            if index % 2:
                node, proof = sha256(b"\1", proof[:32], node), proof[32:]
            elif index + 1 < width:
                node, proof = sha256(b"\1", node, proof[:32]), proof[32:]
            index, width = index // 2, (width + 1) // 2
        assert (proof, base64url(node)) == (b"", claims["root"])


def test_pyhpke_opens_our_sealed_message(a1, a2):
    sealed = a1.seal(BODY, DEST, [a1.certificate, a2.certificate])
    assert sealed.startswith(MAGIC) and BODY not in sealed
    statement, signed = counted(sealed[5:], 1)
    sender, claims = jose_verify(statement.decode(), "tenantry-sealed", a2)
    assert (claims["sha256"], claims["dest"]) == (base64url(sha256(signed)), DEST)

    key, (slots, rest) = private_key(a2.directory), counted(signed, 145)
    [slot] = [slots[at : at + 145] for at in (0, 145) if slots[at : at + 32] == fingerprint(key.public_key())]
    opener = HPKE.create_recipient_context(slot[32:97], KEMKey.from_pyca_cryptography_key(key), context(sender))
    content_key = opener.open(slot[97:])
    assert rest[:32] == sha256(b"tenantry-seal-key\0", content_key)
    assert AESGCM(content_key).decrypt(bytes(12), rest[32:], context(sender)) == BODY


def test_we_open_a_sealed_message_of_pyhpke(a1, a2):
    content_key, to = os.urandom(32), certificate(a2.directory).public_key()
    bound = context(certificate(a1.directory))
    enc, sealer = HPKE.create_sender_context(KEMKey.from_pyca_cryptography_key(to), bound)
    signed = b"\0\1" + fingerprint(to) + enc + sealer.seal(content_key) + sha256(b"tenantry-seal-key\0", content_key)
    signed += AESGCM(content_key).encrypt(bytes(12), BODY, bound)
    statement = jose_sign(a1.directory, "tenantry-sealed", sha256=base64url(sha256(signed)), dest=DEST).encode()
    assert a2.unseal(MAGIC + len(statement).to_bytes(2, "big") + statement + signed, DEST) == (BODY, a1.identity)
