"""Keeps any text in a PostgreSQL database whose encoding is not UTF-8.

A character that the encoding lacks is sent as `{u+0437}`, and read back as itself. The driver does
this for every parameter and cell, so queries and checksums see only the true text. The form has no
character that JSON or LIKE would treat specially.
"""

import codecs
import re
from functools import cache
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader

_HOLDS_ALL = ("UTF8", "SQL_ASCII")
_DOUBTFUL = re.compile(r"[^\x01-\x7f]|\{(?=u\+)")
_ESCAPED = re.compile(r"\{u\+((?!d[89a-f]..\})[0-9a-f]{4}|(?:[1-9a-f]|10)[0-9a-f]{4})\}")


def install(connection: psycopg.Connection[Any], _: object) -> None:
    encoding = connection.info.parameter_status("server_encoding") or "UTF8"
    if encoding not in _HOLDS_ALL:
        connection.adapters.register_dumper(str, _dumper(encoding))
        for kind in ("text", "varchar"):
            connection.adapters.register_loader(kind, _Unescapes)


@cache
def repertoire(encoding: str) -> frozenset[str]:
    """The characters beyond ASCII that an encoding is sure to hold.

    Python and PostgreSQL agree on the encodings of one byte, but not on the others.
    """
    if not encoding.startswith(("LATIN", "ISO_8859", "WIN", "KOI8")):
        return frozenset()
    codec = encoding.replace("WIN", "cp").replace("KOI8", "koi8_")
    return frozenset(codecs.decode(bytes(range(128, 256)), codec, "ignore"))


@cache
def _dumper(encoding: str) -> type[Dumper]:
    held = repertoire(encoding)

    def escaped(found: re.Match[str]) -> str:
        return found[0] if found[0] in held else f"{{u+{ord(found[0]):04x}}}"

    class Escapes(Dumper):
        def dump(self, obj: str) -> bytes:
            return _DOUBTFUL.sub(escaped, obj).encode()

    return Escapes


class _Unescapes(Loader):
    def load(self, data: Buffer) -> str:
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), bytes(data).decode())
