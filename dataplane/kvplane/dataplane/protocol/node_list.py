"""What a router answers to `GET /nodes`."""

from typing import Literal

import msgspec

NodeState = Literal["ready", "draining", "unusable"]


class Listed(msgspec.Struct, kw_only=True):
    """Its load is from all routers and clients. Of an unusable node only the fault is known."""

    name: str | None = None
    address: str
    state: str  # a NodeState, or one that a later release has added
    role: str | None = None
    revision: str | None = None
    running: int | None = None
    waiting: int | None = None
    waiting_tokens: int | None = None
    kv_blocks: int | None = None
    kv_usage: float | None = None  # from 0 to 1
    fault: str | None = None


class NodeList(msgspec.Struct):
    nodes: list[Listed]
