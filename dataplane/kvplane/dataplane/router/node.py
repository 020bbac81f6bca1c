"""A node as a router knows it, for as long as one link to it lasts."""

from dataclasses import dataclass, field

from kvplane.dataplane.protocol.messages import Report
from kvplane.dataplane.protocol.router_link import Outbox, Welcome
from kvplane.dataplane.router.flight import Flight


@dataclass(eq=False, kw_only=True)
class Node:
    """A node that comes back is a new `Node`, so nothing that it says concerns the old requests."""

    address: str
    host: str  # the name in its certificate
    welcome: Welcome
    outbox: Outbox
    flights: dict[str, Flight] = field(default_factory=dict)
    leaving: dict[str, Flight] = field(default_factory=dict)  # taken from it, and yet to end there
    load: Report = field(default_factory=Report.empty)  # the latest
    draining: bool = False
    draining_since_ns: int = 0
    listed: bool = True  # `--nodes` still gives its address

    @property
    def name(self) -> str:
        return self.welcome.ready.node_name

    @property
    def run(self) -> str:
        return self.welcome.run

    @property
    def kv_layout(self) -> str:
        return self.welcome.ready.kv_layout

    @property
    def takes_requests(self) -> bool:
        return self.listed and not self.draining
