"""The exceptions. The class says what to do about an error, and `kind` says exactly what it was."""

from __future__ import annotations


class Error(Exception):
    """Any refusal or failure. `kind` is the name that every language gives it, such as "revoked"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class InvalidArgumentError(Error, ValueError):
    """The caller gave something that cannot work."""


class VerificationError(Error):
    """A message, certificate or token does not hold."""


class DeniedError(VerificationError):
    """Policy, a broker or a region refuses."""


class StorageError(Error):
    """A file cannot be read or written."""


class UnavailableError(Error):
    """A region or broker cannot be reached. Try again later."""


_CLASSES: dict[str, type[Error]] = {
    "invalid_argument": InvalidArgumentError,
    "denied": DeniedError,
    "io": StorageError,
    "unavailable": UnavailableError,
    "internal": Error,
}


def of_kind(kind: str, message: str) -> Error:
    return _CLASSES.get(kind, VerificationError)(kind, message)


def of_broker(kind: str, message: str) -> Error:
    """The exception for a broker's refusal. There, a request or the client itself was judged, and never a message."""
    if kind in ("malformed", "too_large", "unsupported_version"):
        return InvalidArgumentError(kind, message)
    if kind in ("bad_signature", "untrusted", "out_of_scope", "revoked", "expired", "clock", "wrong_purpose"):
        return DeniedError(kind, message)
    return _CLASSES.get(kind, Error)(kind, message)
