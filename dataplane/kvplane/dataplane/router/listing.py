"""The fleet as one router sees it now, for `GET /nodes` and for its metrics."""

from collections.abc import Iterator
from typing import get_args

from aiohttp import web
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvplane.dataplane.frontend.http.routes import json_response
from kvplane.dataplane.protocol.node_list import Listed, NodeState
from kvplane.dataplane.router.links import Links
from kvplane.dataplane.router.members import Members
from kvplane.dataplane.router.node import Node


class Listing(Collector):
    def __init__(self, members: Members, links: Links, model_name: str) -> None:
        self._members = members
        self._links = links
        self._model_name = model_name

    def nodes(self) -> list[Listed]:
        """By name, and then the addresses at which no node can be used."""
        linked = sorted(self._members.nodes.values(), key=lambda node: (node.name, node.address))
        unusable = [
            Listed(address=address, state="unusable", fault=fault)
            for address, fault in sorted(self._links.faults())
        ]
        return [*map(_listed, linked), *unusable]

    async def list_nodes(self, request: web.Request) -> web.Response:
        """The nodes behind this router, with their state and load."""
        return json_response({"nodes": self.nodes()})

    def collect(self) -> Iterator[GaugeMetricFamily]:
        meaning = "The nodes behind this router."
        family = GaugeMetricFamily("kvplane:router_nodes", meaning, labels=("model_name", "state"))
        states = [node.state for node in self.nodes()]
        for state in get_args(NodeState):
            family.add_metric((self._model_name, state), states.count(state))
        yield family


def _listed(node: Node) -> Listed:
    ready = node.welcome.ready
    load = node.load
    return Listed(
        name=node.name,
        address=node.address,
        state="ready" if node.takes_requests else "draining",
        role=node.welcome.role.name.lower(),
        revision=node.welcome.identity.revision,
        running=load.running,
        waiting=sum(load.waiting.values()) + sum(load.compiling.values()),
        waiting_tokens=load.waiting_tokens,
        kv_blocks=ready.kv_blocks,
        kv_usage=1 - load.free_blocks / ready.kv_blocks,
    )
