"""`python -m tenantry`: the signing commands of the `tenantry` program, with the same arguments."""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from . import Error, InvalidArgumentError, Node, __version__, enroll
from ._native import MAX_SEALED

_MAX_TEXT = 1 << 20
_PIECE = 1 << 20
_NAME = re.compile(r"[\w-]+(/|\|[\w-]+\|)[\w-]+|group:.*", re.ASCII)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tenantry", description="Sign, verify and seal messages.")
    parser.add_argument("--version", action="version", version=f"tenantry {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *, message: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--dir", required=True, help="the identity directory")
        if message:
            sub.add_argument("--dest", required=True, help="the queue or topic that the message is for")
            sub.add_argument("file", nargs="?" if name == "seal" else None, help="the file, or - for standard input")
        if name in ("verify", "unseal"):
            sub.add_argument("--max-age", type=_seconds, metavar="SECONDS", help="refuse an older message")
        return sub

    sub = command("enroll", "enrol a directory with a join token", message=False)
    sub.add_argument("--agent", help="the name to enrol under, unless the token fixes it")
    token = sub.add_mutually_exclusive_group()
    token.add_argument("--token", default=os.environ.get("TENANTRY_TOKEN"), help="the token, or set TENANTRY_TOKEN")
    token.add_argument("--token-file", help="a file that holds the token")
    sub = command("refresh", "fetch the bundle, and renew the certificate when that is due", message=False)
    sub.add_argument("--renew", action="store_true", help="renew now")
    sub.add_argument("--rekey", action="store_true", help="renew now, with a new key")
    command("sign", "print a signature of a file for one destination")
    sub = command("verify", "check a file's signature, and print its signer as tenant|region|agent")
    signature = sub.add_mutually_exclusive_group(required=True)
    signature.add_argument("--signature", help="the signature")
    signature.add_argument("--signature-file", help="a file that holds the signature")
    sub = command("seal", "encrypt and sign a file, to standard output")
    sub.add_argument("--to", default=[], nargs="+", action="extend", help="REGION/AGENT, or a certificate file")
    sub.add_argument("--to-group", default=[], action="append", metavar="GROUP", help="GROUP, or TENANT/GROUP")
    command("unseal", "verify and decrypt a sealed file, to standard output")
    sub = command("login", "print a BlazingMQ credential", message=False)
    sub.add_argument("--audience", required=True, help="the broker's audience setting")
    return parser


def _seconds(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise argparse.ArgumentTypeError("give a whole number of seconds")
    return int(text)


def _open(path: str) -> BinaryIO:
    return sys.stdin.buffer if path == "-" else Path(path).open("rb")  # noqa: SIM115


def _digest(path: str) -> bytes:
    digest = hashlib.sha256()
    with _open(path) as file:
        while piece := file.read(_PIECE):
            digest.update(piece)
    return digest.digest()


def _read(path: str, limit: int) -> bytes:
    too_large = InvalidArgumentError("too_large", f"{path} is past the limit of {limit} bytes")
    pieces, size = [], 0
    with _open(path) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise too_large
        while piece := file.read(_PIECE):
            pieces.append(piece)
            size += len(piece)
            if size > limit:
                raise too_large
    return b"".join(pieces)


def _run(args: argparse.Namespace) -> None:
    if args.command == "enroll":
        if args.token_file:
            if "tenantry1_" in args.token_file and not os.path.exists(args.token_file):
                raise InvalidArgumentError("invalid_argument", "a token is not a file's name; use --token")
            args.token = _read(args.token_file, _MAX_TEXT).decode(errors="replace")
        print(enroll(args.dir, args.token, args.agent))
        return
    node = Node(args.dir, refresh=False)
    if args.command == "refresh":
        node.refresh(renew=args.renew, rekey=args.rekey)
    elif args.command == "sign":
        print(node.sign_digest(_digest(args.file), args.dest))
    elif args.command == "verify":
        signature = args.signature
        if signature is None:
            signature = _read(args.signature_file, _MAX_TEXT).decode(errors="replace")
        print(node.verify_digest(_digest(args.file), signature, args.dest, max_age=args.max_age))
    elif args.command == "seal":
        if sys.stdout.isatty():
            raise InvalidArgumentError("invalid_argument", "a sealed message is binary; redirect it to a file")
        # A name wins over a file of that name, so that the working directory cannot change who reads a message.
        recipients = [it if _NAME.fullmatch(it.strip()) else _read(it, _MAX_TEXT) for it in args.to]
        recipients += [f"group:{it}" for it in args.to_group]
        sys.stdout.buffer.write(node.seal(_read(args.file, MAX_SEALED), args.dest, recipients))
    elif args.command == "unseal":
        body, signer = node.unseal(_read(args.file, MAX_SEALED), args.dest, max_age=args.max_age)
        print(f"sealed by {signer}", file=sys.stderr)
        sys.stdout.buffer.write(body)
    else:
        print(node.login(args.audience))


def _main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.command == "enroll" and not (args.token or args.token_file):
        parser.error("give --token or --token-file, or set TENANTRY_TOKEN")
    if args.command == "seal" and not (args.to or args.to_group):
        parser.error("give --to or --to-group")
    if args.command == "seal" and args.file is None:
        # `--to A B FILE` leaves the file among the recipients.
        if len(args.to) < 2:
            parser.error("give the file to seal after the recipients, or - for standard input")
        args.file = args.to.pop()
    try:
        _run(args)
        sys.stdout.flush()
    except (Error, OSError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, BrokenPipeError):
            # The interpreter flushes standard output again as it exits, and would report the closed pipe a second time.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
