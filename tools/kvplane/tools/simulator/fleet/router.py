"""A router of a simulated fleet: the real view and `place`, with no connections."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvplane.contract.fleet import Why
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.placement import place
from kvplane.dataplane.protocol.cache_events import CacheEvent
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.router.view import Ask, FleetView


class Choice(NamedTuple):
    node: str
    why: Why
    cached_tokens: int


class News(NamedTuple):
    """Of one step of a node. A router's view passes over the requests of other routers."""

    load: Load | None
    cache_events: list[CacheEvent]
    accepted: list[str]
    started: list[str]  # they have had their first token there
    ended: list[str]


class SimulatedRouter:
    """A benchmark overrides `choose` to try another rule."""

    def __init__(self, number: int, routers: int, policy: PolicySettings) -> None:
        self.view = FleetView(seed=number)
        self.routers = routers
        self.in_flight = Counter[str]()  # its own requests, by node
        self._policy = policy

    def choose(self, asks: Sequence[Ask]) -> list[Choice]:
        snapshot, keys = self.view.question(asks)
        rows = place(snapshot, self._policy).rows
        columns = rows.node.tolist(), rows.why.tolist(), rows.cached_tokens.tolist()
        return [Choice(keys[node], Why(why), hit) for node, why, hit in zip(*columns, strict=True)]

    def hear(self, node: str, news: News) -> None:
        view = self.view
        if news.load:
            view.note_load(node, news.load, self.routers)
        view.note_cache(node, news.cache_events)
        for request_id in news.accepted:
            view.note_accepted(request_id)
        for request_id in news.started:
            view.note_token(request_id)
        for request_id in news.ended:
            view.note_gone(request_id)
