"""Grant: hand out the token budget, and give every request its verdict.

Better bands come first. Within a band, blocks go by rank and the budget goes to decodes
first, so a prefill leaves a token for each decode of its band that is still to come. Decodes
are settled in bulk; only prefills, and decodes that find the pool empty, are taken one by one.
"""

from enum import Enum, auto
from itertools import groupby
from operator import itemgetter

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Reason, Verdict, Verdicts
from kvplane.controlplane.policy.base import Deferral, Policy, Ranking, Throttle
from kvplane.controlplane.policy.encoder import Encoder
from kvplane.controlplane.policy.hold import Holdings, Shortfall


class Mix(Enum):
    """The kinds of work that a step may hold."""

    DECODES_FIRST = auto()
    BY_RANK = auto()  # both kinds, with no budget set aside for decodes
    DECODES = auto()
    PREFILL = auto()


def grant(policy: Policy, ranking: Ranking, mix: Mix) -> Verdicts:
    walk = _Walk(policy, ranking, mix)
    everyone = len(policy.snapshot)
    prefills = (~policy.snapshot.decodes[ranking.rows]).nonzero()[0]
    # The throttle counts on every decode running, so it has no say once they have all failed.
    if len(prefills) and mix is Mix.DECODES_FIRST:
        walk.throttle = policy.throttle(ranking, walk.encoder)
    if policy.decodes_before_all_prefill:
        walk.serve_band(prefills.tolist(), everyone)
    else:
        members = zip(ranking.band_ends[prefills].tolist(), prefills.tolist(), strict=True)
        for band_end, band in groupby(members, itemgetter(0)):
            walk.serve_band([place for _, place in band], band_end)
    walk.serve_decodes(everyone)
    return walk.finish()


class _Walk:
    def __init__(self, policy: Policy, ranking: Ranking, mix: Mix) -> None:
        snapshot = policy.snapshot
        self.snapshot = snapshot
        self.settings = policy.settings
        self.ranking = ranking
        self.mix = mix
        self.encoder = Encoder(snapshot, policy.settings)
        self.holdings = Holdings(policy, ranking, self.encoder)
        self.throttle = Throttle()
        self.verdicts = Verdicts.blank(len(snapshot))
        self.budget = snapshot.limits.max_num_batched_tokens
        self.cap = self.settings.long_prefill_token_threshold or self.budget
        self.waits: list[bool] = (~snapshot.resident[ranking.rows]).tolist()
        self.decode_growth = snapshot.footprint.growth(
            snapshot.requests.computed, snapshot.decodes.astype(np.int64)
        )
        self.decoded_up_to = 0
        # Nobody is admitted from this place on: `blocker` has no KV, or no room for a span.
        self.closed_from, self.blocker = ranking.first_hidden or (len(snapshot), 0)

    def serve_band(self, prefills: list[int], band_end: int) -> None:
        """Give the band's prefills a capped turn each, then hand them what is left."""
        holders = []
        for place in prefills:
            if self.waits[place] and place >= self.closed_from:
                continue
            self.serve_decodes(place)
            if self._take_turn(place, band_end):
                holders.append(int(self.ranking.rows[place]))
        if holders and self.mix is not Mix.DECODES:
            self.serve_decodes(band_end)
            for row in holders:
                self._extend(row, int(self.snapshot.owed[row]), self.budget)

    def serve_decodes(self, up_to: int) -> None:
        """Settle every decode that ranks before a place."""
        if up_to <= self.decoded_up_to:
            return
        while len(places := self._decodes_between(self.decoded_up_to, up_to)):
            rows = self.ranking.rows[places]
            if self.mix is Mix.PREFILL:
                self._defer_for_interval(rows)
                break
            if not self.budget:
                self._defer(rows, Reason.NO_BUDGET, needed=1, available=0)
                break
            taken = self.decode_growth[rows].cumsum()
            fitting = int(taken.searchsorted(self.holdings.occupancy.free, side="right"))
            count = min(fitting, self.budget)
            if count:
                self.holdings.occupancy.grow(int(taken[count - 1]))
                self.verdicts.tokens[rows[:count]] = 1
                self.budget -= count
            else:
                self._claim(int(places[0]), 1)
            if count == len(rows):
                break
            self.decoded_up_to = int(places[max(count - 1, 0)]) + 1
        self.decoded_up_to = up_to

    def finish(self) -> Verdicts:
        verdicts = self.verdicts
        verdicts.verdict[verdicts.tokens > 0] = Verdict.GRANTED.value
        if self.snapshot.has_images:
            for row in (verdicts.tokens * ~self.snapshot.decodes).nonzero()[0].tolist():
                verdicts.encodes[row] = self.encoder.unencoded(row, verdicts.tokens.item(row))
        behind = (verdicts.verdict == 0).nonzero()[0]
        if len(behind):
            self._defer(behind, Reason.BEHIND, needed=0, available=0, other=self.blocker)
        return verdicts

    def _take_turn(self, place: int, band_end: int) -> bool:
        """Decide on one prefill. Return whether it may have more once all have had a turn."""
        row = int(self.ranking.rows[place])
        waits = self.waits[place]
        if place >= self.closed_from if waits else not self.holdings.stays[row]:
            return False
        owed = int(self.snapshot.owed[row])
        if waits and not self.holdings.occupancy.slots and not self.holdings.candidates(place):
            slots = self.snapshot.limits.max_num_seqs
            self._defer(row, Reason.NO_SLOT, needed=slots + 1, available=slots)
        elif self.mix is Mix.DECODES:
            self._defer_for_interval(row)
        else:
            self._offer_chunk(place, band_end, owed)
        if self.verdicts.tokens[row]:
            return True
        if self._bars_admission(row, waits):
            self._close_from(place)
            return False
        return not waits

    def _bars_admission(self, row: int, waits: bool) -> bool:
        """Whether a deferred prefill could starve if worse ranks were let in."""
        reason = self.verdicts.reason.item(row)
        if waits:  # Worse ranks cannot take the encoder from it, but they can take blocks.
            return reason != Reason.NO_ENCODER_BUDGET or not self.holdings.has_room_for(row)
        # A span needs much at once, and each new stream would leave it less.
        lacks_room = reason in (Reason.NO_BUDGET, Reason.NO_SLACK, Reason.NO_BLOCKS)
        return lacks_room and self.encoder.next_span(row, 0) is not None

    def _offer_chunk(self, place: int, band_end: int, owed: int) -> None:
        """Grant a prefill what the budget, encoder, throttle and pool allow, in that order."""
        row = int(self.ranking.rows[place])
        budget = self._prefill_budget(place, band_end)
        least = self.encoder.least(row, 0)
        if budget < least:
            self._defer(row, Reason.NO_BUDGET, needed=owed, available=max(0, budget))
            return
        chunk = self._allowed(row, 0, min(owed, max(self.cap, least), budget))
        if isinstance(chunk, Deferral):
            self._defer(row, chunk.reason, chunk.needed, chunk.available, chunk.other)
            return
        victims = self._claim(place, chunk)
        granted = int(self.verdicts.tokens[row])
        if granted:
            self._note(row, 0, granted)
        if victims:  # those that were decodes do not need the tokens set aside for them
            self._extend(row, min(owed, self.cap), self._prefill_budget(place, band_end))

    def _allowed(self, row: int, granted: int, wanted: int) -> int | Deferral:
        """What the encoder and the throttle allow, of tokens that are at least the row's least."""
        encoder = self.encoder
        reach = encoder.allows(row, granted, wanted)
        if not reach and (span := encoder.next_span(row, granted)):
            return Deferral(Reason.NO_ENCODER_BUDGET, span.length, encoder.room_for(span))
        allowed = self.throttle.allows(row, granted, reach)
        return allowed if isinstance(allowed, Deferral) else encoder.whole(row, granted, allowed)

    def _note(self, row: int, granted: int, tokens: int) -> None:
        self.throttle.note(row, granted, tokens)  # first, since it asks what the encoder adds
        self.encoder.note(row, granted, tokens)

    def _claim(self, place: int, tokens: int) -> list[int]:
        """Grant as much of a chunk as there is room for. Return the victims."""
        row = int(self.ranking.rows[place])
        room = self.holdings.claim(place, tokens)
        if isinstance(room, Shortfall):
            self._defer(row, Reason.NO_BLOCKS, room.needed, room.available)
            return []
        self.verdicts.tokens[row] = room.tokens
        self.budget -= room.tokens
        if room.victims:
            self.verdicts.verdict[room.victims] = Verdict.PREEMPTED.value
            self.verdicts.other[room.victims] = self.snapshot.requests.number[row]
            self._close_from(int(np.argmax(self.ranking.rows == room.victims[-1])))
        return room.victims

    def _extend(self, row: int, up_to: int, budget: int) -> None:
        granted = int(self.verdicts.tokens[row])
        wanted = min(up_to - granted, budget)
        if wanted < self.encoder.least(row, granted):
            return
        allowed = self._allowed(row, granted, wanted)
        if isinstance(allowed, Deferral):
            return
        tokens = self.holdings.extend(row, granted, allowed)
        if tokens:
            self._note(row, granted, tokens)
            for column in self.verdicts:
                column[row] = 0
            self.verdicts.tokens[row] = granted + tokens
            self.budget -= tokens

    def _prefill_budget(self, place: int, band_end: int) -> int:
        if self.mix is not Mix.DECODES_FIRST:
            return self.budget
        return self.budget - len(self._decodes_between(place, band_end))

    def _decodes_between(self, start: int, stop: int) -> Column:
        rows = self.ranking.rows[start:stop]
        return (self.snapshot.decodes[rows] & self.holdings.stays[rows]).nonzero()[0] + start

    def _close_from(self, place: int) -> None:
        if place < self.closed_from:
            self.closed_from = place
            self.blocker = int(self.snapshot.requests.number[self.ranking.rows[place]])

    def _defer_for_interval(self, rows: int | Column) -> None:
        interval = self.settings.prefill_schedule_interval
        self._defer(rows, Reason.PREFILL_INTERVAL, interval, self.snapshot.step % interval)

    def _defer(
        self, rows: int | Column, reason: Reason, needed: int, available: int, other: int = 0
    ) -> None:
        self.verdicts.other[rows] = other
        self.verdicts.verdict[rows] = Verdict.DEFERRED.value
        self.verdicts.reason[rows] = reason.value
        self.verdicts.needed[rows] = needed
        self.verdicts.available[rows] = available
