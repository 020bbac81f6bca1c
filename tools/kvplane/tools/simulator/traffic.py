"""An epoch's record as a workload: its requests, its node, and what its steps cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import PS_PER_NS, StepCost, Work, pairs
from kvplane.contract.plan import Plan, Verdict
from kvplane.contract.record.drafts import Draft, read_drafts
from kvplane.contract.record.segment import PREFIX_HASH_BYTES, Segment
from kvplane.contract.settings import LARGEST_SETTING
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.audit.query.usage import BEFORE_QUEUE
from kvplane.controlplane.audit.store.projection import entry_ns
from kvplane.dataplane.engine.cost_meter import Sample, fit_drafter, fit_step_cost
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.tools.simulator.recorded_drafts import RecordedDrafts
from kvplane.tools.simulator.simulated_drafter import Chances
from kvplane.tools.simulator.simulator import SimulatedNode
from kvplane.v1 import record_pb2

_SAMPLES_PER_KIND = 1000
_FORMAT_1_HASH_BYTES = 8
_UNKNOWN_CHANCES = Chances()


@dataclass
class Recorded:
    record: record_pb2.RequestRecord  # its end, or else its arrival
    hashes: NDArray[np.uint32]  # of its full blocks, output included
    chances: Chances = _UNKNOWN_CHANCES  # of its drafts


def name_of(request_id: str, attempt: int) -> str:
    """A request's id in a replay, where each of its attempts on the node must have its own."""
    return f"{request_id}#{attempt}" if attempt else request_id


def came_ns(record: record_pb2.RequestRecord) -> int:
    """When it came to the node's engine."""
    prepared_ns = sum(record.spent_ns.get(part, 0) for part in BEFORE_QUEUE)
    return record.resumed_ns or record.arrived_ns + prepared_ns


@dataclass
class Traffic:
    node: SimulatedNode
    requests: list[Recorded]  # in the order in which they came
    preemptions: Counter[str]  # by the victim's `name_of`
    ended_ns: int
    cost_error: float  # the median, as a share of a step's time
    utc_offset_ns: int = 0  # of its clock
    model: str = ""


@dataclass
class _Reader:
    requests: dict[str, Recorded] = field(default_factory=dict)
    preemptions: Counter[str] = field(default_factory=Counter)
    samples: list[Sample] = field(default_factory=list)
    drafts: RecordedDrafts = field(default_factory=RecordedDrafts)
    last: tuple[Snapshot, Plan] | None = None
    scheduled: Plan | None = None  # the last plan that was no fallback
    free_swap_blocks: int = 0
    busy_since_ns: int | None = None
    ended_ns: int = 0

    def take(self, segment: Segment) -> None:
        width = _FORMAT_1_HASH_BYTES if segment.header.format == 1 else PREFIX_HASH_BYTES
        self.drafts.keeps_kv = segment.header.settings.drafter_keeps_kv
        for entry, decided in segment.turns():
            if entry.lost_before:
                self.busy_since_ns = None
            self._take_requests(entry, width // PREFIX_HASH_BYTES)
            self.preemptions.update(
                name_of(c.request, c.attempt)
                for c in entry.changes
                if c.verdict == int(Verdict.PREEMPTED)
            )
            if decided:
                self.last = decided
                self.drafts.note_plan(*decided)
                self.scheduled = self.scheduled if entry.decision.fallback else decided[1]
                self.free_swap_blocks = max(self.free_swap_blocks, decided[0].free_swap_blocks)
            if entry.HasField("step") and self.last:
                self._take_step(entry, *self.last)
            self.ended_ns = max(self.ended_ns, entry_ns(entry))

    def _take_requests(self, entry: record_pb2.Entry, stride: int) -> None:
        for record in (*entry.arrivals, *entry.ends):
            hashes = np.frombuffer(record.prefix_hashes, "<u4")[::stride]
            own = record_pb2.RequestRecord()  # a copy, or it would keep its whole entry alive
            own.CopyFrom(record)
            name = name_of(record.id, record.attempt)
            if arrived := self.requests.get(name):
                self.requests[name] = Recorded(own, np.concatenate((arrived.hashes, hashes)))
            elif not record.outcome or not record.number:  # else it came before this stretch
                self.requests[name] = Recorded(own, hashes)

    def _take_step(self, entry: record_pb2.Entry, snapshot: Snapshot, plan: Plan) -> None:
        """A step's time runs from the end of the one before, so the engine's own work counts."""
        step = entry.step
        drafts = read_drafts(step)
        work = self._work(step, snapshot, plan, drafts)
        self.drafts.note_step(drafts, step.draft_ns)
        ended_ns = step.started_ns + step.duration_ns
        began_ns = step.started_ns - entry.decision.waited_ns
        if self.busy_since_ns is not None and snapshot.requests.arrived_ns[0] < self.busy_since_ns:
            began_ns = self.busy_since_ns
        self.samples.append((work, ended_ns - began_ns - step.swap_ns - step.draft_ns))
        self.busy_since_ns = ended_ns

    def _work(
        self, step: record_pb2.Step, snapshot: Snapshot, plan: Plan, drafts: dict[int, Draft]
    ) -> Work:
        """The model's, without the drafter's."""
        granted = plan.rows.tokens > 0
        tokens = plan.rows.tokens[granted]
        starts = snapshot.requests.computed[granted]
        yielding = int((tokens == snapshot.owed[granted]).sum())
        if leased := step.number - snapshot.step:
            starts = starts + tokens + leased - 1
            tokens = np.ones_like(tokens)
        drafted = 0
        draft_pairs = 0
        if drafts or self.drafts.gained:
            numbers = snapshot.requests.number[granted].tolist()
            starts = starts + np.array([self.drafts.gained[n] for n in numbers], np.int64)
            lengths = np.array([drafts[n].drafted if n in drafts else 0 for n in numbers])
            drafted = int(lengths.sum())
            draft_pairs = int(pairs(starts + 1, lengths).sum())
        plain = Work.of(starts.tolist(), tokens.tolist(), yielding + drafted)
        return plain._replace(
            tokens=plain.tokens + drafted,
            pairs=plain.pairs + draft_pairs,
            encoded=sum(each.length for each in step.encodes),
        )


def read_traffic(segments: Iterable[Segment]) -> Traffic | None:
    """None if no request both arrives and gets a verdict in these segments."""
    reader = _Reader()
    settings = None
    header = record_pb2.Header()
    for segment in segments:
        reader.take(segment)
        header = segment.header
        settings = segment.header.settings if segment.header.HasField("settings") else None
    if reader.last is None or not reader.samples or not reader.requests:
        return None
    snapshot, plan = reader.last
    requests = sorted(reader.requests.values(), key=lambda each: came_ns(each.record))
    usual = reader.drafts.whole.chances(_UNKNOWN_CHANCES)
    for each in requests:
        each.chances = reader.drafts.by_number[each.record.number].chances(usual)
    limits = snapshot.limits
    footprint = snapshot.footprint
    settings = settings or record_pb2.NodeSettings(  # format 1 leaves them to be inferred
        max_model_len=footprint.most_tokens(
            limits.kv_blocks, limits.max_num_batched_tokens, LARGEST_SETTING
        ),
        swap_blocks=reader.free_swap_blocks,
        prefix_caching=any(len(each.hashes) for each in requests),
    )
    cost = replace(
        _fit(reader.samples, snapshot.cost.expert_permille), swap_ps=snapshot.cost.swap_ps
    )
    if asks := reader.drafts.samples:
        once, each_pass, each_token = fit_drafter(_spread(asks))
        cost = replace(cost, drafting_ps=once, draft_pass_ps=each_pass, draft_token_ps=each_token)
    bounds = QueueBounds(
        max_num_queued_reqs=settings.max_num_queued_reqs or None,
        max_num_queued_tokens=settings.max_num_queued_tokens or None,
        max_num_queued_reqs_per_tenant=settings.max_num_queued_reqs_per_tenant or None,
        queue_timeout_ns=settings.queue_timeout_ns or None,
        shed_early=settings.shed_early,
    )
    node = SimulatedNode(
        policy=(reader.scheduled or plan).policy,
        limits=limits,
        block_size=footprint.block_size,
        max_model_len=settings.max_model_len,
        swap_blocks=settings.swap_blocks,
        prefix_caching=settings.prefix_caching,
        bounds=bounds,
        cost=cost,
        windows=footprint.windows,
        state_blocks=footprint.state_blocks,
        drafter_keeps_kv=settings.drafter_keeps_kv,
        draft_acceptance=(round(usual.acceptance, 3),),
        draft_misses=round(usual.misses, 3),
    )
    times = ((cost.step_ns(work), ns) for work, ns in reader.samples)
    error = median(abs(fitted - real) / max(1, fitted, real) for fitted, real in times)
    return Traffic(
        node=node,
        requests=requests,
        preemptions=reader.preemptions,
        ended_ns=reader.ended_ns,
        cost_error=error,
        utc_offset_ns=header.utc_offset_ns,
        model=header.model,
    )


def with_equal_outputs(traffic: Traffic) -> Traffic | None:
    """A guess at the outputs of unfinished requests, which only their ends would tell of.

    Each is taken to be that of the requests with its prompt, as in greedy decoding. Return None
    if none has such a twin.
    """
    block_size = traffic.node.block_size
    by_prompt = defaultdict[object, list[Recorded]](list)
    for each in traffic.requests:
        if each.record.number:
            length = each.record.prompt_tokens
            by_prompt[length, each.hashes[: length // block_size].tobytes()].append(each)
    guessed: dict[str, Recorded] = {}
    random = np.random.default_rng(0)
    for twins in by_prompt.values():
        if len(twins) > 1 and (unfinished := [t.record for t in twins if not t.record.outcome]):
            known = max((twin.hashes for twin in twins), key=len)
            more = max(record.max_tokens for record in unfinished) // block_size + 1
            hashes = np.concatenate((known, random.integers(2**32, size=more, dtype=np.uint32)))
            guessed |= {name_of(r.id, r.attempt): Recorded(r, hashes) for r in unfinished}
    if not guessed:
        return None
    requests = [guessed.get(name_of(r.record.id, r.record.attempt), r) for r in traffic.requests]
    return replace(traffic, requests=requests)


def _fit(samples: list[Sample], expert_permille: int) -> StepCost:
    """Fit a spread of the steps, and scale the result so that all of them take what they took."""
    kinds = defaultdict[object, list[Sample]](list)
    for work, ns in samples:
        kinds[bool(work.pairs), work.tokens > work.samples, bool(work.encoded)].append((work, ns))
    chosen = [sample for kind in kinds.values() for sample in _spread(kind)]
    cost = fit_step_cost(chosen, expert_permille)
    predicted_ns = sum(cost.step_ns(work) for work, _ in samples)
    if not predicted_ns:
        return StepCost(base_ps=PS_PER_NS)  # a clock that stood still would never bring an arrival
    scale = max(1, sum(ns for _, ns in samples)) / predicted_ns
    return cost.scaled(scale)


def _spread(samples: list[Sample]) -> list[Sample]:
    return samples[:: len(samples) // _SAMPLES_PER_KIND + 1]
