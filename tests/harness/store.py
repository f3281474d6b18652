"""Edits to an authority's SQLite store, for states that would take a test too long to reach."""

import contextlib
import sqlite3
import zlib


def checksum(*cells):
    """The checksum of a row, as docs/formats.md gives it."""
    crc = 0
    for cell in cells:
        if cell is None or isinstance(cell, int):
            kind, number, data = int(cell is not None), cell or 0, b""
        else:
            kind, data = (3, cell.encode()) if isinstance(cell, str) else (4, cell)
            number = len(data)
        crc = zlib.crc32(bytes([kind]) + number.to_bytes(8, "big", signed=True) + data, crc)
    return 1 << 32 | crc


@contextlib.contextmanager
def edit(authority, table):
    """A connection in a transaction. At its end, every row of `table` gets the checksum of what it then holds."""
    with contextlib.closing(sqlite3.connect(authority.dir / "authority.db", timeout=30)) as store, store:
        store.create_function("checksum", -1, checksum)
        yield store
        *columns, last = [name for _, name, *_ in store.execute(f"PRAGMA table_info({table})")]
        store.execute(f"UPDATE {table} SET {last} = checksum({', '.join(columns)})")
