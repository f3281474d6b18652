"""Tenant identities for shared message brokers: enrol, sign, verify and seal."""

from __future__ import annotations

import ssl
from typing import TYPE_CHECKING

from . import _native, _tls
from ._errors import DeniedError, Error, InvalidArgumentError, StorageError, UnavailableError, VerificationError
from ._native import (
    SIGNATURE_PROPERTY,
    CertificateAuthority,
    Identity,
    Peer,
    Signer,
    certificate_request,
    enroll,
    install,
)

if TYPE_CHECKING:
    from typing_extensions import Self

__version__ = _native.VERSION
__all__ = [
    "SIGNATURE_PROPERTY",
    "CertificateAuthority",
    "DeniedError",
    "Error",
    "Identity",
    "InvalidArgumentError",
    "Node",
    "Peer",
    "Signer",
    "StorageError",
    "UnavailableError",
    "VerificationError",
    "certificate_request",
    "enroll",
    "install",
]


class Node(_native.Node):
    """An identity directory, kept fresh by a thread until it is closed or collected.

    With `token_file`, a new directory is enrolled first. With `refresh=False` there is no thread. `settings` are a
    broker's, and say who is a superuser. A node may be shared by threads, and used on both sides of a fork.
    """

    def ssl_context(self, region: str | None = None) -> ssl.SSLContext:
        """A client context that presents this node's current certificate at each connection.

        It accepts only a broker of `region`, by default this node's own, that is not revoked.
        """
        return _tls.client_context(self, region)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
