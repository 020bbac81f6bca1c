"""Hold: who keeps or gets KV blocks and a slot, and who is evicted to make the room.

Claims come in rank order, so a victim always lies ahead and no grant is ever undone.
"""

from typing import NamedTuple

from kvplane.contract.occupancy import Occupancy
from kvplane.controlplane.policy.base import Policy, Ranking
from kvplane.controlplane.policy.encoder import Encoder


class Room(NamedTuple):
    tokens: int
    victims: list[int]


class Shortfall(NamedTuple):
    needed: int
    available: int  # counting all that eviction could free


class Holdings:
    def __init__(self, policy: Policy, ranking: Ranking, encoder: Encoder) -> None:
        snapshot = policy.snapshot
        self._policy = policy
        self.occupancy = Occupancy(snapshot)
        self.stays = snapshot.resident.copy()  # residents that have not been evicted
        self._snapshot = snapshot
        self._ranking = ranking
        self._encoder = encoder
        self._reserve_full_isl = policy.settings.scheduler_reserve_full_isl

    def candidates(self, place: int) -> list[int]:
        """Whom a request may evict, worst first. A resident may evict any worse rank."""
        rows = self._ranking.rows
        waits = not self._snapshot.resident[rows[place]]
        worse = rows[self._policy.displaces_from(self._ranking, place) if waits else place + 1 :]
        worst_first: list[int] = worse[self.stays[worse]][::-1].tolist()
        return worst_first

    def has_room_for(self, row: int) -> bool:
        """Whether the pool could hold a waiting request's known tokens, with nobody evicted."""
        self.occupancy.join(row)
        has_room = self.occupancy.unreserved >= 0
        self.occupancy.leave(row)
        return has_room

    def claim(self, place: int, tokens: int) -> Room | Shortfall:
        """Take the blocks for a chunk, and for a waiting request a slot, evicting if need be."""
        occupancy = self.occupancy
        row = int(self._ranking.rows[place])
        waits = not self._snapshot.resident[row]
        gated = waits and self._reserve_full_isl
        needed = int(self._snapshot.still_needed[row]) if gated else self._growth(row, 0, tokens)
        if waits:
            free_before = occupancy.free
            occupancy.join(row)
            needed += free_before - occupancy.free  # its cache hit no longer counts as free

        def spare() -> int:
            return occupancy.unreserved if gated else occupancy.free - self._growth(row, 0, tokens)

        def fits() -> bool:
            return occupancy.slots >= 0 and spare() >= 0

        if fits():
            occupancy.grow(self._growth(row, 0, tokens))
            return Room(tokens, [])

        victims = []
        for candidate in self.candidates(place):
            occupancy.leave(candidate)
            victims.append(candidate)
            if fits():
                break
        if fits():
            for victim in victims[::-1]:  # spare the unneeded, best rank first
                occupancy.join(victim)
                if fits():
                    victims.remove(victim)
                else:
                    occupancy.leave(victim)
            self.stays[victims] = False
            occupancy.grow(self._growth(row, 0, tokens))
            return Room(tokens, victims)

        shortfall = Shortfall(needed=needed, available=needed + spare())
        for candidate in victims:
            occupancy.join(candidate)
        shrunk = self.extend(row, 0, tokens) if not gated and occupancy.slots >= 0 else 0
        if shrunk:
            return Room(shrunk, [])
        if waits:
            occupancy.leave(row)
        return shortfall

    def extend(self, row: int, granted: int, wanted: int) -> int:
        """Add up to `wanted` tokens to a grant, out of free blocks only. Return how many."""
        if self.occupancy.free < 0:
            return 0
        computed = int(self._snapshot.requests.computed[row]) + granted
        tokens = min(wanted, self._snapshot.footprint.largest_chunk(computed, self.occupancy.free))
        tokens = self._encoder.whole(row, granted, tokens)
        self.occupancy.grow(self._growth(row, granted, tokens))
        return tokens

    def _growth(self, row: int, granted: int, tokens: int) -> int:
        computed = int(self._snapshot.requests.computed[row]) + granted
        return self._snapshot.footprint.growth(computed, tokens)
