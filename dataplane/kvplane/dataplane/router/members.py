"""The nodes that a router is linked to, and their sum: one big node, as its front end sees it."""

from collections import Counter

from msgspec.structs import replace

from kvplane.dataplane.frontend.identity import difference
from kvplane.dataplane.protocol.messages import Ready, Report
from kvplane.dataplane.protocol.router_link import Identity, LinkError
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.view import FleetView


class Members:
    def __init__(self, identity: Identity) -> None:
        self.nodes: dict[str, Node] = {}  # by run
        self.open: dict[str, Node] = {}  # those that take requests
        self.view = FleetView()
        self._identity = identity
        self._layouts = Counter[str]()
        self._revision: str | None = None  # that of the first node
        self._running = 0
        self._waiting = Counter[int]()
        self._compiling = Counter[int]()
        self._waiting_tokens = 0
        self._free_blocks = 0

    def add(self, node: Node, *, streams_wait: bool) -> None:
        """Raise LinkError if it could not go on with another's streams, token for token."""
        identity = node.welcome.identity
        if why := difference(identity, self._identity):
            raise LinkError(f"it serves {node.welcome.model}, and {why}")
        if twin := self.nodes.get(node.run):
            raise LinkError(f"it is {twin.name}, which is in use at {twin.address}")
        if (self.nodes or streams_wait) and identity.revision != self._revision:
            raise LinkError(
                f"its revision is {identity.revision}, and the other nodes' {self._revision}"
            )
        self._revision = identity.revision
        self.nodes[node.run] = node
        self._layouts[node.kv_layout] += 1
        self.view.add(node.run, node.welcome.ready, node.welcome.role)
        self.review(node)

    def review(self, node: Node) -> None:
        self.view.set_open(node.run, node.takes_requests)
        if node.takes_requests:
            self.open[node.run] = node
        else:
            self.open.pop(node.run, None)

    def remove(self, node: Node) -> None:
        self.note_load(node, Report.empty())
        del self.nodes[node.run]
        self.open.pop(node.run, None)
        self._layouts[node.kv_layout] -= 1
        self.view.remove(node.run)

    def unlike(self, node: Node) -> set[str]:
        """The runs of the open nodes that cannot take its KV."""
        if self._layouts[node.kv_layout] == len(self.nodes):
            return set()
        return {run for run, other in self.open.items() if other.kv_layout != node.kv_layout}

    def note_load(self, node: Node, load: Report) -> None:
        before = node.load
        node.load = load
        self._running += load.running - before.running
        self._waiting_tokens += load.waiting_tokens - before.waiting_tokens
        self._free_blocks += load.free_blocks - before.free_blocks
        for total, old, new in (
            (self._waiting, before.waiting, load.waiting),
            (self._compiling, before.compiling, load.compiling),
        ):
            if old != new:
                total.subtract(old)
                total.update(new)

    def with_total_load(self, news: Report) -> Report:
        return replace(
            news,
            running=self._running,
            waiting=self._waiting,
            compiling=self._compiling,
            waiting_tokens=self._waiting_tokens,
            free_blocks=self._free_blocks,
        )

    def as_one(self) -> Ready:
        """Its context is the shortest of theirs, so that any of them can resume any request."""
        all_ready = [node.welcome.ready for node in self.nodes.values()]
        return replace(
            # An image goes only to the nodes that can encode it.
            max(reversed(all_ready), key=lambda ready: ready.most_span_tokens),
            max_model_len=min(ready.max_model_len for ready in all_ready),
            kv_blocks=sum(ready.kv_blocks for ready in all_ready),
            max_num_seqs=sum(ready.max_num_seqs for ready in all_ready),
        )
