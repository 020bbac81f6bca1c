"""From the names in `--nodes` to the addresses that they have now."""

import asyncio
import logging
import socket
from collections import defaultdict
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
        self._ports: defaultdict[str, set[int]] = defaultdict(set)  # by host
        for name in names.split(","):
            host, _, port = name.rpartition(":")
            self._ports[host.strip("[]")].add(int(port))
        self._found: dict[str, list[Endpoint]] = {}  # by host
        self._failing: set[str] = set()

    async def watch(self) -> Listings:
        yield set()  # a router waits for the first listing, and need not wait for DNS
        while True:
            await asyncio.gather(*map(self._look_up, self._ports))
            yield {endpoint for found in self._found.values() for endpoint in found}
            await asyncio.sleep(_LOOK_UP_S)

    async def _look_up(self, host: str) -> None:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The nodes that the name gave last may well outlive a fault of DNS.
            if host not in self._failing:
                log.warning("Cannot look up %s of --nodes: %s", host, error)
            self._failing.add(host)
            return
        self._failing.discard(host)
        self._found[host] = [
            Endpoint(address=listening.address(str(each[4][0]), port), host=host)
            for each in found
            for port in self._ports[host]
        ]
