"""Bounds the memory that requests in flight hold for their images.

A file of a hundred bytes can become megabytes of inputs, so the bounds on the queue do not.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from kvplane.dataplane.protocol.images import Array, ImageSpan
from kvplane.dataplane.protocol.submission import Rejection
from kvplane.dataplane.ranked_pool import ShedError

_TENANTS_AT_THEIR_BOUND = 2  # in one class
_COPIES_OF_WHAT_IS_SENT = 3  # about: as base64 in the body, and again in what is parsed from that


class Holder(NamedTuple):
    service_class: str
    tenant: str


class _Held(NamedTuple):
    holder: Holder
    size: int
    array: "weakref.ref[Array]"  # so the count is right however a request ends


class ImageMemory:
    """Each class has its own room, and one tenant cannot fill that."""

    def __init__(self, most_bytes: int) -> None:
        """That is for a tenant in a class."""
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._held: list[_Held] = []

    def require_room(self, holder: Holder) -> None:
        """Raise ShedError if it is full. So the last request in may take it past its bound."""
        with self._lock:
            self._held = [held for held in self._held if held.array()]
            of_class = [h for h in self._held if h.holder.service_class == holder.service_class]
        own = sum(held.size for held in of_class if held.holder == holder)
        total = sum(held.size for held in of_class)
        if own >= self._most_bytes or total >= _TENANTS_AT_THEIR_BOUND * self._most_bytes:
            why = "The images of requests in flight fill --image-memory. Try again later."
            raise ShedError(why, Rejection.IMAGE_MEMORY)

    def note(self, holder: Holder, spans: Sequence[ImageSpan], sent_bytes: int) -> None:
        """Count the spans for as long as they live, and with them what they were made of."""
        size = sum(span.input_bytes for span in spans) + _COPIES_OF_WHAT_IS_SENT * sent_bytes
        last = [*spans[-1].inputs.values()][-1]
        with self._lock:
            self._held.append(_Held(holder=holder, size=size, array=weakref.ref(last)))
