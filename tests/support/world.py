"""The real engine, ledger and policy around a model that notices any misuse of KV.

Each KV slot stores a hash of the whole prefix up to its token, and each output token is a
function of that hash. So a wrong block table, a stale hit or a lost token changes the result.
"""

import zlib
from array import array
from collections import Counter

from kvplane.contract import checker, wire
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.engine.decider import Answer
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.request import Outcome, Submission
from kvplane.dataplane.kv.ledger import Ledger

VOCABULARY = 3  # small, so that prefixes often meet


def _chain(digest, token):
    return zlib.crc32(bytes([token]), digest)


def undisturbed(prompt, count):
    digest, output = 1, []
    for token in prompt:
        digest = _chain(digest, token)
    for _ in range(count):
        output.append(digest % VOCABULARY)
        digest = _chain(digest, output[-1])
    return output


class HashModel:
    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}  # (block, offset) to (hash of the prefix before, hash of it with the token)

    def _slot(self, table, position):
        return table[position // self.block_size], position % self.block_size

    def submit(self, batch):
        tokens, writes, reads, self.output = iter(batch.token_ids), {}, set(), []
        rows = zip(batch.starts, batch.lengths, batch.block_tables, batch.sampling, strict=True)
        for start, length, table, sampling in rows:
            digest = 1
            for position in range(start):
                reads.add(slot := self._slot(table, position))
                before, after = self.slots[slot]
                assert before == digest, "the KV is of another prefix"
                digest = after
            for position in range(start, start + length):
                slot = self._slot(table, position)
                assert slot not in writes, "two rows write one slot"
                writes[slot] = digest, (digest := _chain(digest, next(tokens)))
            if sampling is not None:
                self.output.append(digest % VOCABULARY)
        assert not reads & writes.keys(), "a row overwrites KV that another reads"
        self.slots |= writes

    def collect(self):
        return self.output


class World:
    def __init__(
        self,
        *,
        block_size=2,
        kv_blocks=8,
        max_num_seqs=4,
        max_num_batched_tokens=8,
        waiting_window=None,
        prefix_caching=True,
        max_queued=None,
        model=None,
        **policy,
    ):
        window = waiting_window or max_num_seqs
        self.policy, self.now = PolicySettings(**policy), 0
        self.engine = Engine(
            model or HashModel(block_size),
            Ledger(Footprint(block_size), kv_blocks, prefix_caching),
            Limits(kv_blocks, max_num_seqs, max_num_batched_tokens, window),
            max_model_len=kv_blocks * block_size,
            max_queued=max_queued,
            clock=lambda: self.now,
        )
        self.requests, self.turns = [], []
        self._leased = None

    def submit(self, prompt, max_tokens, **fields):
        packed = array("i", prompt).tobytes()
        name = fields.pop("id", f"r{len(self.requests) + 1}")
        request = self.engine.submit(Submission(name, packed, max_tokens, self.now, **fields))
        self.requests.append(request)
        return request

    def decider(self, snapshot):
        """Decide as the service does, through the wire, and check the plan in full."""
        received = wire.decode_snapshot(wire.encode_snapshot(snapshot))
        plan = wire.decode_plan(wire.encode_plan(decide(received, self.policy)))
        assert checker.faults(snapshot, plan) == []
        return Answer(plan)

    def step(self):
        self.engine.step(self.decider)
        self.now += 1_000_000
        self.turns.append(turn := self.engine.journal.take_turn())
        self.check_blocks()
        return turn

    def drain(self, most_steps=2000):
        for _ in range(most_steps):
            if not self.engine.live:
                break
            self.step()
        assert not self.engine.live, "a request never ends"
        assert self.engine.ledger.free_blocks == self.engine.limits.kv_blocks

    def check_blocks(self):
        engine, footprint = self.engine, self.engine.ledger.footprint
        holders = Counter(b for request in engine.live.values() for b in request.account.table)
        assert len(holders) + engine.ledger.free_blocks == engine.limits.kv_blocks
        assert all(0 <= block < engine.limits.kv_blocks for block in holders)
        assert len(engine.residents) <= engine.limits.max_num_seqs
        assert len(engine.residents) + len(engine.waiting) == len(engine.live)
        for request in engine.live.values():
            assert len(request.account.table) == footprint.held(request.account.computed)

    def check_outputs(self):
        for request in self.requests:
            submission = request.submission
            output = output_of(request)
            assert output == undisturbed(array("i", submission.prompt), len(output))
            if request.outcome is Outcome.LENGTH:
                assert len(output) == submission.max_tokens

    def changes(self, request):
        return [c for turn in self.turns for c in turn.changes if c.request is request]


def output_of(request):
    return request.account.tokens[request.prompt_tokens :].tolist()
