"""A chat's images, and the marks that keep their places in its text.

Every turn's content is a string until it meets the template, so that turns can be merged, moved
and rewritten with no thought of images. A mark has a secret in it, so no client can write one.
"""

import binascii
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from kvplane.dataplane.images.limits import ImageError

Source = str | bytes  # a URL, which may be a data: one, or the file itself

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = re.compile(rb"[^\w\s+/=]")


class Attached(NamedTuple):
    number: int  # from 1, in the order of the request
    source: Source


class Attachments:
    def __init__(self) -> None:
        self.images: list[Attached] = []

    def content(self, parts: Sequence[str | Attached]) -> str:
        """A turn that has images reaches the template part by part, as the client sent it."""
        if all(isinstance(part, str) for part in parts):
            return "\n".join(map(str, parts))
        marked = (part if isinstance(part, str) else self._mark(part.number) for part in parts)
        return self._mark("").join(marked)

    def add(self, source: Source) -> Attached:
        self.images.append(Attached(number=len(self.images) + 1, source=source))
        return self.images[-1]

    def parts(self, content: str) -> Iterator[str | Attached]:
        for at, piece in enumerate(re.split(self._mark(r"(\d*)"), content)):
            if piece:
                yield self.images[int(piece) - 1] if at % 2 else piece

    def _mark(self, number: int | str) -> str:
        return f"<{self._secret} {number}>"

    @cached_property
    def _secret(self) -> str:
        return secrets.token_hex(16)


def is_inline(source: Source) -> bool:
    return isinstance(source, bytes) or source[:100].lstrip().lower().startswith("data:")


def file_of(source: Source) -> bytes:
    """Base64 may come in lines, in either alphabet, percent-encoded, or without its padding."""
    if isinstance(source, bytes):
        return source
    header, comma, payload = source.partition(",")
    if not comma or "base64" not in header.lower():
        raise ImageError("is a data: URL without base64. Begin it with data:image/png;base64,")
    text = unquote_to_bytes(payload).translate(_FROM_URL_SAFE)
    # Such as Python's b'...' or a second header, whose letters would pass for the file's start.
    if stray := _NOT_BASE64.search(text[:100]):
        why = f"has {stray[0].decode('latin-1')!r} in its base64"
        raise ImageError(f"{why}. Send the base64 alone, with no quotes and no second header.")
    try:
        return binascii.a2b_base64(text + b"==")
    except ValueError:
        raise ImageError("is not valid base64. Check that it is whole.") from None
