"""The settings that could have shortened a request's delays, judged by those that were in force."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kvplane.common.words import counted
from kvplane.contract.plan import Plan, Reason
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.audit.query.waits import Waits
from kvplane.controlplane.audit.query.wording import notable

_MOST_CURES = 3
_EVICTIONS = ("preempted", "recompute", "swap")


class _Cure(NamedTuple):
    why: str
    flags: str = ""  # of `replay`


def advice(story: dict[str, Any], waits: Waits, snapshot: Snapshot, plan: Plan) -> list[str]:
    """`snapshot` and `plan` are of its longest wait."""
    case = _Case(story, waits, snapshot, plan)
    by_flags: dict[str, _Cure] = {}
    for cure in (*case.reordering(), *case.resizing(), *case.dead_ends()):
        by_flags.setdefault(cure.flags, cure)
    replay = f"kvplane replay --request {story['id']}"
    return [
        f"{why}. To try it: {replay} {flags}" if flags else f"{why}."
        for why, flags in list(by_flags.values())[:_MOST_CURES]
    ]


class _Case:
    def __init__(self, story: dict[str, Any], waits: Waits, snapshot: Snapshot, plan: Plan) -> None:
        self._story = story
        self._waits = waits
        self._snapshot = snapshot
        self._plan = plan
        self._limits = snapshot.limits
        self._policy = plan.policy
        lacks = [cause for cause in waits.causes if cause["resource"] != "prefill"]
        self._causes = notable(story, lacks)
        self._has_queued = bool(self._causes and waits.holders)
        self._rivals = [
            other
            for other in waits.admitted_first
            if other.tenant != story["tenant"] and self._is_peer(other.priority)
        ]

    def reordering(self) -> Iterator[_Cure]:
        """Settings that would have let it in sooner."""
        if not self._has_queued:
            return
        policy = self._policy
        priority = self._story["priority"]
        first = self._waits.admitted_first
        if not policy.is_built_in:
            name = " of ".join(filter(None, (policy.scheduling_policy, policy.package)))
            why = f"The policy {name} chose the order, which the node checked for safety only"
            yield _Cure(f"{why}. Another may suit it better", "--scheduling-policy priority")
        if policy.scheduling_policy == "fcfs" and any(
            other.priority > priority for other in self._waits.holders
        ):
            why = "Requests of a worse priority held the room, which fcfs allows"
            yield _Cure(why, "--scheduling-policy priority")
        # Fair shares favour the tenant that is served less, which its own may not be.
        if self._rivals and self._chief_holder() != self._story["tenant"]:
            went = f"{counted(len(self._rivals), 'request')} of other tenants went first"
            if policy.fair_shares:
                yield _Cure(f"{went}, by their fair shares", "--tenant-weights TENANT=N")
            else:
                yield _Cure(f"{went}; with fair shares, tenants take turns", "--fair-shares")
        passed = sum(other.is_younger and not self._is_peer(other.priority) for other in first)
        if passed > max(1, len(first) / 2) and not policy.aging_ns:
            why = f"{counted(passed, 'later request')} passed it, which aging limits"
            yield _Cure(why, "--aging-seconds S")

    def resizing(self) -> Iterator[_Cure]:
        budget = counted(self._limits.max_num_batched_tokens, "token")
        parts = [piece["part"] for piece in notable(self._story, self._story["split"])]
        for lack in (*(cause["reason"] for cause in self._causes), *parts):
            match lack:
                case "no_slot":
                    yield self._more_room(slots=True, blocks=self._pool_was_full())
                case "no_blocks":
                    yield self._more_room(slots=False, blocks=True)
                case "no_budget":
                    yield _Cure(f"A step may need more than {budget}", "--max-num-batched-tokens N")
                    if self._waited_for_a_long_prompt():
                        why = "A cap on each chunk of prefill lets other prompts have a turn"
                        yield _Cure(why, "--long-prefill-token-threshold N")
                case "no_encoder_budget":
                    yield from self._more_encoding()
                case "prefill_interval":
                    why = "Prefill and decodes could share every step"
                    yield _Cure(why, "--prefill-schedule-interval 1")
                case "neighbour_prefill" if self._waits.prefill_was_encoding:
                    yield _Cure(
                        "Most of that prefill was encoding, and an image span is never divided. "
                        "Smaller ones (--mm-processor-kwargs) stall others less, and a node with "
                        "--role prefill keeps them away from streams"
                    )
                case "neighbour_prefill":
                    why = f"With steps of fewer than {budget}, a prefill stalls others less at once"
                    yield _Cure(why, "--max-num-batched-tokens N")
        if set(parts) & set(_EVICTIONS):
            # An eviction does not say what it was for, but the wait after it does.
            lacked = {cause["reason"] for cause in self._waits.causes} & {"no_slot", "no_blocks"}
            blocks = lacked != {"no_slot"} or self._pool_was_full()
            yield self._more_room(slots=lacked != {"no_blocks"}, blocks=blocks)

    def dead_ends(self) -> Iterator[_Cure]:
        """What an operator would try next, in vain."""
        if not self._has_queued or self._policy.fair_shares or self._rivals:
            return
        peers = {other.tenant for other in self._waits.holders if self._is_peer(other.priority)}
        if self._chief_holder() in peers - {self._story["tenant"]}:
            yield _Cure(
                "--fair-shares evicts nobody, so it helps only once other tenants' requests of "
                "its priority queue ahead of it. Here none were admitted first"
            )

    def _more_room(self, *, slots: bool, blocks: bool) -> _Cure:
        sizes = [counted(self._limits.max_num_seqs, "slot")] * slots
        sizes += [counted(self._limits.kv_blocks, "KV block")] * blocks
        flags = ["--max-num-seqs N"] * slots + ["--kv-blocks N"] * blocks
        return _Cure(f"The node may need more than {' and '.join(sizes)}", " ".join(flags))

    def _more_encoding(self) -> Iterator[_Cure]:
        """The encoder's budget, its cache or the streams' targets may have been the bound."""
        rows = self._plan.rows
        needed = rows.needed[rows.reason == Reason.NO_ENCODER_BUDGET.value].max(initial=0).item()
        read = {
            span.image: span
            for row, tokens in enumerate(rows.tokens.tolist())
            for span in self._snapshot.spans(row, tokens)
        }.values()
        budget = self._limits.encoder_budget
        cache = self._limits.encoder_cache
        is_over_budget = needed + sum(span.length for span in read if not span.encoded) > budget
        is_over_cache = needed + sum(span.length for span in read) > cache
        if is_over_budget or is_over_cache:
            sizes = [f"encode over {budget:,}"] * is_over_budget
            sizes += [f"read over {cache:,}"] * is_over_cache
            flags = ["--max-num-encoder-input-tokens N"] * is_over_budget
            flags += ["--encoder-cache-size N"] * is_over_cache
            yield _Cure(f"A step may need to {' and '.join(sizes)} image tokens", " ".join(flags))
        if needed and self._snapshot.decodes.any():
            why = "Beside streams, a step encodes one image span, or what their tpot_s allows"
            yield _Cure(why, "--classes FILE")

    def _is_peer(self, priority: int) -> bool:
        counts_as = self._policy.class_priority
        return counts_as(priority) == counts_as(self._story["priority"])

    def _chief_holder(self) -> str | None:
        """The tenant with the largest share of its longest wait."""
        return next((each["tenant"] for each in self._causes[0]["tenants"]), None)

    def _pool_was_full(self) -> bool:
        footprint = self._snapshot.footprint
        needed = footprint.blocks(self._story["prompt_tokens"], self._limits.max_num_batched_tokens)
        return bool(needed > self._snapshot.free_blocks)

    def _waited_for_a_long_prompt(self) -> bool:
        """The cap only makes room within a band."""
        cell = self._snapshot.requests
        is_long = self._snapshot.owed >= self._limits.max_num_batched_tokens
        is_long &= self._snapshot.owed > self._story["prompt_tokens"]
        has_peer = any(map(self._is_peer, cell.priority[is_long].tolist()))
        return has_peer and not self._policy.long_prefill_token_threshold
