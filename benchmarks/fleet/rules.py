"""Other routers' rules, written from their published descriptions.

Each gets what kvplane's router gets: the nodes' loads and cache listings, 50 ms old, with its own
requests counted from their dispatch. That is fresher than smg's usual poll of 10 s.
"""

from itertools import count
from math import ceil, sqrt
from random import Random
from statistics import mean
from types import SimpleNamespace

from kvplane.contract.fleet import State, Why
from kvplane.tools.simulator.fleet.router import Choice, SimulatedRouter


class Rule(SimulatedRouter):
    moves = False

    def __init__(self, number, routers, policy):
        super().__init__(number, 1, policy)  # none of them allows for another router
        self.random = Random(number)

    def choose(self, asks):
        (ask,) = asks
        nodes = self.nodes_for(ask)
        self.random.shuffle(nodes)  # for ties
        node = self.pick(nodes, ask.known_tokens)
        return [Choice(node.key, Why.LEAST_LOADED, node.cached)]

    def nodes_for(self, ask):
        snapshot, keys = self.view.question([ask])
        queues = snapshot.queues
        nodes = []
        for row, cached in zip(
            snapshot.candidates.node, snapshot.candidates.cached_tokens, strict=True
        ):
            node = SimpleNamespace(**{k: int(v[row]) for k, v in snapshot.table("nodes").items()})
            own = queues.node == row
            node.key = keys[row]
            node.cached = int(cached)
            node.owed_tokens = int(queues.owed_tokens @ own)
            node.waiting = int(queues.waiting @ own)
            node.waiting_blocks = int(queues.blocks @ own)
            node.used_blocks = node.kv_blocks - node.free_blocks
            nodes.append(node)
        return nodes


class RoundRobin(Rule):
    def __init__(self, number, routers, policy):
        super().__init__(number, routers, policy)
        self._turns = count(number)

    def pick(self, nodes, prompt):
        return sorted(nodes, key=lambda node: node.key)[next(self._turns) % len(nodes)]


class Smg(Rule):
    """`cache_aware` with KV events: the best holders that are not hot, by least expected wait."""

    def pick(self, nodes, prompt):
        average = mean(self.in_flight[node.key] for node in nodes)
        margin = min(64, max(4, ceil(2 * sqrt(average))))
        cool = [n for n in nodes if self.in_flight[n.key] <= max(1.5 * average, average + margin)]
        best = max(node.cached for node in nodes)
        candidates = [node for node in cool if node.cached == best] or cool if best else nodes
        return min(candidates, key=self._wait_s)

    @staticmethod
    def _wait_s(node):
        used = min(0.999, node.used_blocks / node.kv_blocks)
        return (node.owed_tokens + 1024 * node.running) / 2000 + 0.15 * used / (1 - used)


class LMetric(Rule):
    def pick(self, nodes, prompt):
        def score(node):
            return (node.owed_tokens + prompt - node.cached) * (node.running + node.waiting + 1)

        return min(nodes, key=score)


class Dynamo(Rule):
    def pick(self, nodes, prompt):
        def score(node):
            prefill_blocks = (node.owed_tokens + prompt - node.cached) / node.block_size
            return prefill_blocks + node.used_blocks + node.waiting_blocks

        return min(nodes, key=score)


class Llumnix(Rule):
    """The freest node gets arrivals, and short running requests of the least free one.

    Its headroom for high priorities has no published size, and is left out.
    """

    moves = True
    LOW, HIGH = 10, 60  # the band of freeness that it aims for, in decode steps

    def choose(self, asks):
        if asks[0].source is None:
            return super().choose(asks)
        choices = [Choice(ask.source, Why.STAYS, 0) for ask in asks]
        running = [at for at, ask in enumerate(asks) if ask.state is State.RUNNING]
        if running:
            nodes = sorted(self.nodes_for(asks[0]), key=self._freeness)
            for source, target in zip(nodes[: len(nodes) // 2], reversed(nodes), strict=False):
                own = [at for at in running if asks[at].source == source.key]
                if own and self._freeness(source) < self.LOW and self._freeness(target) > self.HIGH:
                    at = min(own, key=lambda at: (-asks[at].priority, asks[at].known_tokens))
                    choices[at] = Choice(target.key, Why.ROOM, asks[at].known_tokens - 1)
        return choices

    def pick(self, nodes, prompt):
        return max(nodes, key=self._freeness)

    @staticmethod
    def _freeness(node):
        """All of the queue counts, as in its dispatcher, so that a burst does not herd."""
        return (node.free_blocks - node.waiting_blocks) * node.block_size / max(1, node.running)


class Placing(SimulatedRouter):
    moves = False


class Moving(SimulatedRouter):
    moves = True


RULES = {
    "kvplane": Moving,
    "no-moves": Placing,
    "round-robin": RoundRobin,
    "smg": Smg,
    "lmetric": LMetric,
    "dynamo": Dynamo,
    "llumnix": Llumnix,
}
