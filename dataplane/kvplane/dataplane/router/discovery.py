"""From the names in `--nodes` to the addresses that they have now."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple

from kvplane.common import listening

log = logging.getLogger(__name__)

_LOOK_UP_S = 2.0


class Endpoint(NamedTuple):
    address: str  # IP:PORT
    host: str  # the name that gave it, for which its certificate must be valid


Listings = AsyncIterator[set[Endpoint]]
"""Where the nodes are, again and again."""


class Discovery:
    def __init__(self, names: str) -> None:
        """`names` is HOST:PORT, or several with commas between them."""
        self._found: dict[str, list[Endpoint]] = {name: [] for name in names.split(",")}
        self._failing: set[str] = set()

    async def watch(self) -> Listings:
        yield set()  # a router waits for the first listing, and need not wait for DNS
        while True:
            await asyncio.gather(*map(self._look_up, self._found))
            yield {endpoint for found in self._found.values() for endpoint in found}
            await asyncio.sleep(_LOOK_UP_S)

    async def _look_up(self, name: str) -> None:
        bracketed, _, port = name.rpartition(":")
        host = bracketed.strip("[]")
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The nodes that the name gave last may well outlive a fault of DNS.
            if name not in self._failing:
                log.warning("Cannot look up %s of --nodes: %s", host, error)
            self._failing.add(name)
            return
        self._failing.discard(name)
        self._found[name] = [
            Endpoint(address=listening.address(str(each[4][0]), int(port)), host=host)
            for each in found
        ]
