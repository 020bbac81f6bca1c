"""An epoch's name, such as 20261231T120000Z0628f943-9c01d2aa-5be1f07c.

After the start and a random part come the node's seat in its spool, and a tag of its host. Every
row of the audit has the name, and schedulers of every release store it. Names from earlier
releases end after the random part.
"""

import hashlib
import secrets
import time

SEAT = slice(25, 33)
HOST = slice(34, 42)


def tag(*names: str) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:8]


def new_epoch(seat: str | None, host: str) -> str:
    """Epochs sort by their start, so a spool is shipped oldest first."""
    started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    own = secrets.token_hex(4)
    return f"{started}{own}-{seat or own}-{tag(host)}"
