"""The real engine, ledger and policy around a model that notices any misuse of KV.

Each KV slot stores a hash of the whole prefix up to its token, and each output token is a
function of that hash. So a wrong block table, a stale hit or a lost token changes the result.
A recurrent state is that hash too, in every slot of its blocks, and must agree with the KV.
"""

import pickle
import zlib
from array import array
from collections import Counter
from dataclasses import replace
from itertools import count, cycle, pairwise, product

from kvplane.contract import wire
from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import Limits, PolicySettings, ServiceClass
from kvplane.controlplane.checker import plans
from kvplane.controlplane.policy import decide
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.loop import Loop, Pace
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.requests import classify
from kvplane.dataplane.engine.requests.request import Phase
from kvplane.dataplane.kv.account import NO_BLOCK
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.images import Array, ImageSpan
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Submit
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.runner.interface import NO_TOKEN, StepOutput
from kvplane.dataplane.scheduler_client.decider import Answer, Decider

VOCABULARY = 3  # small, so that prefixes often meet
MS = 1_000_000  # what a step takes on the world's clock
COST = StepCost(floor_ps=600 * MS, token_ps=200 * MS, context_ps=5 * MS, pair_ps=MS)
CLASSES = (
    ServiceClass("quick", 0, ttft_ns=3 * MS, tpot_ns=3 * MS // 2),
    ServiceClass("steady", 1, ttft_ns=12 * MS, tpot_ns=4 * MS),
    ServiceClass("patient", 2, ttft_ns=60 * MS, tpot_ns=15 * MS),
)


def _chain(digest, token):
    return zlib.crc32(bytes([token]), digest)


def picture(start, length, which=0, size=4):
    """A span whose pixels take `size` bytes."""
    inputs = {"pixel_values": Array("float32", (size // 4,), bytes(size))}
    return ImageSpan(start, length, digest=bytes([which, length]) * 16, inputs=inputs)


def _embedded(token, position, spans):
    """A picture stands in for its tokens, and shifts all that follows, as it does positions."""
    for span in spans:
        if span.start <= position < span.end:
            return (16 + 31 * span.digest[0] + position - span.start) % 256
    return (token + VOCABULARY * sum(span.end <= position for span in spans)) % 256


def undisturbed(prompt, tokens, spans=()):
    digest, output = 1, []
    for position, token in enumerate(prompt):
        digest = _chain(digest, _embedded(token, position, spans) if spans else token)
    for position in range(len(prompt), len(prompt) + tokens):
        output.append(digest % VOCABULARY)
        digest = _chain(digest, _embedded(output[-1], position, spans))
    return output


class Guesser:
    """A drafter that knows how each request goes on. It spoils drafts as `faults` says.

    That is a string to cycle through, with a character for each ask: a digit for the index of the
    first wrong token, `+` for a right draft, and `-` for none.
    """

    def __init__(self, faults="+", most_tokens=4, keeps_kv=False):
        self.most_tokens, self.keeps_kv = most_tokens, keeps_kv
        self.faults = cycle(faults)
        self.asks, self.known = [], set()
        self.world, self.tokens_read = None, 0

    def propose(self, asks):
        return [self._guess(ask, next(self.faults)) for ask in asks]

    def _guess(self, ask, fault):
        assert 0 < ask.most <= self.most_tokens
        assert ask.read < len(ask.tokens)
        account = self.world.live.by_number[ask.number].account
        assert account.computed == len(ask.tokens) - 1, "the last token is yet to land"
        if self.keeps_kv:
            needed = self.world.ledger.footprint.table_length(len(ask.tokens) + ask.most)
            assert len(ask.block_table) == needed
            self.tokens_read += len(ask.tokens) - ask.read
        self.asks.append(ask._replace(tokens=ask.tokens[:]))
        self.known.add(ask.number)
        draft = undisturbed(ask.tokens, ask.most, account.images) if fault != "-" else []
        if fault.isdigit() and int(fault) < len(draft):
            draft[int(fault)] = (draft[int(fault)] + 1) % VOCABULARY
        return draft

    def forget(self, number):
        self.known.discard(number)


class HashModel:
    shard_bytes = (1024,)

    def __init__(self, block_size, windows=(0,), state_blocks=0):
        self.block_size, self.windows, self.state_blocks = block_size, windows, state_blocks
        # By (block, offset): the group, and the hash of the prefix up to the slot's token.
        self.slots, self.swap_space = {}, {}
        self.duplicated = 0
        self.checkpoints = 0
        self.limits, self.encoded = None, {}  # the lengths of the encoder's outputs, by key
        self.forgotten = 0
        self.fail_next = False  # the first row of the next step that samples

    def swap(self, outgoing, incoming):
        self._copy(self.slots, self.swap_space, outgoing)
        self._copy(self.swap_space, self.slots, incoming)

    def duplicate(self, copies):
        assert not {old for old, _ in copies} & {new for _, new in copies}
        assert len({new for _, new in copies}) == len(copies), "two copies go to one block"
        self.duplicated += len(copies)
        self._copy(self.slots, self.slots, copies)

    def read_blocks(self, blocks):
        offsets = range(self.block_size)
        contents = ([self.slots.get((block, at)) for at in offsets] for block in blocks)
        return [b"".join(pickle.dumps(each).ljust(self.shard_bytes[0]) for each in contents)]

    def write_blocks(self, blocks, shards):
        for index, block in enumerate(blocks):
            content = pickle.loads(shards[0][index * self.shard_bytes[0] :])
            self.slots |= {(block, at): slot for at, slot in enumerate(content)}

    def _copy(self, source, target, copies):
        for (old, new), offset in product(copies, range(self.block_size)):
            assert NO_BLOCK not in (old, new)
            target[new, offset] = source.get((old, offset))

    def _slot(self, table, position, group):
        block = table[position // self.block_size * len(self.windows) + group]
        assert block != NO_BLOCK
        return block, position % self.block_size

    def _read(self, table, start, reads):
        """The hash of the prefix before `start`. All that each group can see must lead to it."""
        digests = set()
        for group, window in enumerate(self.windows):
            digest = None
            for position in range(max(0, start - window + 1) if window else 0, start):
                reads.add(slot := self._slot(table, position, group))
                where, before, after = self.slots[slot]
                assert where == (group, position), "the KV is of another group or position"
                assert before == (digest or before if position else 1), "or of another prefix"
                digest = after
            digests.add(digest if start else 1)
        [digest] = digests
        return digest

    def _state(self, table, tokens, digest):
        """What the slots of a state hold after so many tokens."""
        assert len(table) == self.state_blocks
        places = product(enumerate(table), range(self.block_size))
        return {(block, at): (("state", place), tokens, digest) for (place, block), at in places}

    def _write_state(self, table, tokens, digest, writes):
        state = self._state(table, tokens, digest)
        assert not state.keys() & writes.keys(), "a state shares a block"
        writes |= state

    def _encode(self, batch):
        for key in batch.forgets:
            del self.encoded[key]
        self.forgotten += len(batch.forgets)
        for key, span in batch.encodes:
            assert key not in self.encoded, "an image is encoded though its output is there"
            self.encoded[key] = span.length
        assert batch.work.encoded == sum(span.length for _, span in batch.encodes)
        assert batch.work.encoded <= self.limits.encoder_budget
        assert sum(self.encoded.values()) <= self.limits.encoder_cache
        for row, images in batch.images.items():
            start, end = batch.starts[row], batch.starts[row] + batch.lengths[row]
            for key, span in images:
                if span.start < end and start < span.end:
                    assert key in self.encoded, "a chunk reaches into an image that is not there"
                    assert span.end <= end or not self.limits.whole_spans

    def forward(self, batch):
        if batch.images:
            self._encode(batch)
        # A failed row's token is no token, and what follows from it is thrown away.
        tokens = (
            token if token >= 0 else self.drawn[-1 - token] % 256 for token in batch.token_ids
        )
        writes, reads, self.best = {}, set(), []
        rows = zip(batch.starts, batch.lengths, batch.block_tables, strict=True)
        self.held = [sum(block != NO_BLOCK for block in table) for table in batch.block_tables]
        self.spans = list(zip(batch.starts, batch.lengths, strict=True))
        states = batch.state_tables or [()] * len(batch.starts)
        indexes, wanted = count(), set(batch.wanted())
        self.checkpoints += len(batch.checkpoints)
        for row, ((start, length, table), state) in enumerate(zip(rows, states, strict=True)):
            spans = [span for _, span in batch.images.get(row, ())]
            digest = self._read(table, start, reads)
            if start:
                expected = self._state(state, start, digest).items()
                assert expected <= self.slots.items(), "the state is stale, or another's"
            for position in range(start, start + length):
                before, digest = digest, _chain(digest, _embedded(next(tokens), position, spans))
                for group in range(len(self.windows)):
                    slot = self._slot(table, position, group)
                    assert slot not in writes, "two rows write one slot"
                    writes[slot] = (group, position), before, digest
                if (index := next(indexes)) in wanted:
                    self.best.append(digest % VOCABULARY)
                if checkpoint := batch.checkpoints.get(index):
                    self._write_state(checkpoint, position + 1, digest, writes)
            self._write_state(state, start + length, digest, writes)
        assert not reads & writes.keys(), "a row overwrites KV that another reads"
        self.slots |= writes

    def sample(self, batch):
        self.drawn = self.best
        if self.fail_next and self.best:
            self.drawn = [NO_TOKEN, *self.best[1:]]
            self.fail_next = False
        self.output = StepOutput.of_draws(batch, self.drawn)

    def collect(self):
        return self.output


class SetPace(Pace):
    """With no `length`, bridges are as long as a node would make them."""

    def __init__(self):
        super().__init__(async_scheduling=True)
        self.ahead, self.length, self.overlapping = False, 0, True
        self.running = False

    def note_start(self, step):
        super().note_start(step)
        self.running = True

    def looks_ahead(self, step):
        return self.ahead and super().looks_ahead(step)

    def bridge(self, step, leased_steps):
        if self.length is None:
            return super().bridge(step, leased_steps)
        return None if leased_steps > self.length else self.length

    def overlaps(self, step):
        return self.overlapping and self.ahead and super().overlaps(step)


class World(Decider):
    """It is the scheduler and the clients of the engine's real loop.

    With `eager`, its plans allow all the drafts that are safe, whether or not they would pay.
    """

    def __init__(
        self,
        *,
        block_size=2,
        windows=(0,),
        state_blocks=0,
        longest=1 << 20,
        kv_blocks=8,
        max_num_seqs=4,
        max_num_batched_tokens=8,
        waiting_window=None,
        prefix_caching=True,
        swap_blocks=0,
        bounds=None,
        model=None,
        drafter=None,
        eager=False,
        encoder_budget=0,
        encoder_cache=0,
        whole_spans=False,
        cost=COST,
        **policy,
    ):
        window = waiting_window or max_num_seqs
        self.settings, self.now = PolicySettings(**policy), 0
        self.bounds = bounds or QueueBounds()
        self.model = model or HashModel(block_size, windows, state_blocks)
        footprint = getattr(self.model, "footprint", Footprint(block_size, windows, state_blocks))
        limits = Limits(
            kv_blocks,
            max_num_seqs,
            max_num_batched_tokens,
            window,
            encoder_budget=encoder_budget,
            encoder_cache=encoder_cache,
            whole_spans=whole_spans,
        )
        if isinstance(self.model, HashModel):
            self.model.limits = limits
        self.engine = Engine(
            self.model,
            Ledger(footprint, kv_blocks, prefix_caching, swap_blocks),
            limits,
            decider=self,
            max_model_len=classify.fit_max_model_len(footprint, limits, longest, None),
            bounds=self.bounds,
            drafter=drafter,
            clock=lambda: self.now,
        )
        self.drafter, self.eager = drafter, eager
        if isinstance(drafter, Guesser):
            drafter.world = self
        self.engine.meter.cost = cost
        self.engine.meter.note_step = lambda *_: None  # so that it stays
        self.live, self.ledger = self.engine.requests, self.engine.requests.ledger
        self.requests, self.turns, self.decisions = [], [], 0
        self.pace = SetPace()
        self._loop = Loop(self.engine, self, self.pace)
        self._published, self._meanwhile = [], None

    def submit(self, prompt, max_tokens, **fields):
        packed = array("i", prompt).tobytes()
        name = fields.pop("id", f"r{len(self.requests) + 1}")
        grammar = fields.pop("grammar", None)
        submission = Submission(name, packed, max_tokens, **{"arrived_ns": self.now} | fields)
        request = self.live.submit(submission, grammar)
        self.requests.append(request)
        self.check_bounds()
        return request

    def submit_choices(self, n, prompt, max_tokens, **fields):
        packed = array("i", prompt).tobytes()
        first = Submission(f"r{len(self.requests) + 1}", packed, max_tokens, self.now, **fields)
        choices = self.live.submit_choices(Submit([first], n).choices(), [None] * n)
        self.requests += choices
        return choices

    def __call__(self, snapshot):
        """Decide as the service does, through the wire, and check the plan in full."""
        self.decisions += 1
        received = wire.decode_snapshot(wire.encode_snapshot(snapshot))
        plan = wire.decode_plan(wire.encode_plan(decide(received, self.settings)))
        assert plans.faults(snapshot, plan) == []
        return Answer(_with_all_drafts(snapshot, plan) if self.eager else plan)

    def check_bounds(self):
        queued = [request for request in self.live if request.phase is Phase.WAITING]
        tokens = sum(request.prompt_tokens for request in queued)
        assert len(queued) <= (self.bounds.max_num_queued_reqs or len(queued))
        assert len(queued) == 1 or tokens <= (self.bounds.max_num_queued_tokens or tokens)

    def step(self, meanwhile=None, bridge=0, overlap=True):
        """With `meanwhile`, which may submit and abort, the engine works ahead during the step.

        Return all that the loop has published, as one turn.
        """
        self.pace.ahead, self.pace.length, self.pace.overlapping = bool(meanwhile), bridge, overlap
        self._published, self._meanwhile, self.pace.running = [], meanwhile, False
        self._loop.step()
        self._loop.publish_landed()
        self.now += MS
        turn = self._published.pop() if self._published else Turn()
        for earlier in reversed(self._published):
            assert not earlier.step
            turn.arrivals[:0], turn.changes[:0] = earlier.arrivals, earlier.changes
            turn.ends[:0] = earlier.ends
        self.turns.append(turn)
        assert not self.ledger.lent_blocks
        self.check_blocks()
        return turn

    @property
    def takes_commands(self):
        """Whether a node would take commands before its next step."""
        self.engine.await_plan()
        return not self.engine.next_step_is_settled

    def take_commands(self, wait):
        if self._meanwhile and self.pace.running:
            self._meanwhile()

    def publish(self, turn):
        if turn:
            self._published.append(turn)

    def drain(self, most_steps=2000):
        for _ in range(most_steps):
            self.step()
            if not (
                self.live.unended or self.engine.next_step_is_settled or self.engine.journal.turn
            ):
                break
        assert not self.live.unended, "a request never ends"
        assert self.ledger.free_blocks == self.ledger.kv_blocks
        assert not getattr(self.drafter, "known", None), "the drafter is not told of an end"

    def check_blocks(self):
        live, ledger = self.live, self.ledger
        holders = Counter(block for request in live for block in _held(request.account))
        assert all(holders[block] == 1 for request in live for block in request.account.state)
        assert len(holders) + ledger.free_blocks == ledger.kv_blocks
        assert all(0 <= block < ledger.kv_blocks for block in holders)
        residents = sum(bool(request.account.table) for request in live)
        assert residents <= live.limits.max_num_seqs
        assert residents + len(live.waiting) == len(live)
        swapped = [block for request in live for block in _blocks(request.account.swap_table)]
        assert len(set(swapped)) == len(swapped)
        assert len(swapped) + ledger.free_swap_blocks == ledger.swap_blocks
        for request in live:
            account = request.account
            assert request.cached_tokens < request.prompt_tokens
            assert len(_held(account)) == ledger.footprint.held(account.computed)
            assert (request.phase is Phase.RUNNING) == bool(account.table) != request.waits

    def check_outputs(self):
        ends = Counter(request for turn in self.turns for request in turn.ends)
        assert ends == Counter(self.requests), "each request ends exactly once"
        for request in self.requests:
            submission = request.submission
            output = output_of(request)
            assert output == undisturbed(
                array("i", submission.prompt), len(output), submission.images
            )
            if request.outcome is Outcome.LENGTH:
                assert len(output) == submission.max_tokens

    def totals(self):
        names = ("preemptions", "swaps", "cached_tokens", "drafted_tokens", "accepted_tokens")
        totals = Counter({name: sum(getattr(r, name) for r in self.requests) for name in names})
        totals["asked_ahead"] = sum(t.decision.asked_ahead for t in self.turns if t.decision)
        totals["bridges"] = sum(turn.step.bridge > 0 for turn in self.turns if turn.step)
        totals["overlapped"] = sum(turn.step.overlapped for turn in self.turns if turn.step)
        totals["rejected"] = totals["drafted_tokens"] - totals["accepted_tokens"]
        totals["asked_behind_drafts"] = sum(
            any(each.accepted for each in before.drafts) and after.decision.asked_ahead
            for before, after in pairwise(self.turns)
            if after.decision
        )
        totals["encoded_tokens"] = sum(request.encoded_tokens for request in self.requests)
        totals["forgotten"] = getattr(self.model, "forgotten", 0)
        totals["checkpoints"] = getattr(self.model, "checkpoints", 0)
        return totals + Counter(steps=self.engine.next_step - 1, requests=len(self.requests))

    def changes(self, request):
        return [c for turn in self.turns for c in turn.changes if c.request is request]


def _with_all_drafts(snapshot, plan):
    draft = plan.rows.draft.copy()
    plan = replace(plan, rows=plan.rows._replace(draft=draft))
    for row in (snapshot.decodes * plan.rows.tokens).nonzero()[0]:
        while safety_fault(snapshot, plan) is None:
            draft[row] += 1
        draft[row] -= 1
    return plan


def answer_after(world, snapshot, round_trip_ns):
    """A plan that takes so long to come on the world's clock, which waiting for it moves on."""
    plan, came_ns = world(snapshot).plan, world.now + round_trip_ns

    def wait(until_ns=None):
        in_time = until_ns is None or came_ns <= until_ns
        world.now = max(world.now, came_ns if in_time else until_ns)
        return Answer(plan, came_ns=came_ns) if in_time else None

    return wait


def _blocks(table):
    return [block for block in table if block != NO_BLOCK]


def _held(account):
    return _blocks(account.table + account.state)


def output_of(request):
    return request.account.tokens[request.prompt_tokens :].tolist()
