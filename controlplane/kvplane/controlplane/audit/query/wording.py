"""The sentences of a story. They hold callers' text as it came; whoever shows them escapes it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvplane.common.words import counted, duration

# A delay is worth a mention from this fraction of the latency.
_NOTABLE = 0.05
_MOST_DELAYS = 3


class _Part(NamedTuple):
    label: str
    delay: str = ""  # as a clause of the answer; empty for the request's own work
    cure: str = ""  # flags of `replay` that may shorten it


_BLOCKS = "--kv-blocks N"
_SLOTS = "--max-num-seqs N"
_CHUNKS = "--max-num-batched-tokens N"
_PARTS = {
    "prefill": _Part("computing its prompt"),
    "decode": _Part("computing its output"),
    "running": _Part("running"),
    "intake": _Part("getting to its first verdict", "took {} to get to its first verdict"),
    "no_blocks": _Part("waiting for KV blocks", "waited {} for KV blocks", _BLOCKS),
    "no_slot": _Part("waiting for a slot", "waited {} for a slot", _SLOTS),
    "no_budget": _Part(
        "waiting for a share of the token budget",
        "waited {} for a share of the token budget",
        "--long-prefill-token-threshold N",
    ),
    "behind": _Part("waiting behind a better-ranked request", "waited {} behind"),
    "prefill_interval": _Part(
        "waiting for the prefill interval",
        "waited {} for the prefill interval",
        "--prefill-schedule-interval 1",
    ),
    "beyond_window": _Part("waiting far back in its queue", "waited {} in a long queue", _SLOTS),
    "no_slack": _Part("yielding to others' targets", "waited {} so that others met their targets"),
    "paced": _Part("waiting while prefill was paced", "waited {} while prefill was paced"),
    "preempted": _Part("the steps that evicted it", "lost {} in steps that evicted it", _BLOCKS),
    "recompute": _Part("computing evicted KV again", cure=_BLOCKS),
    "swap": _Part("copying KV to and from swap space", "lost {} to swapping", _BLOCKS),
    "neighbour_prefill": _Part("neighbours' prefill", "lost {} to neighbours' prefill", _CHUNKS),
    "scheduler": _Part("waiting for the scheduler", "waited {} for the scheduler"),
    "between_steps": _Part("the engine's work between steps", "lost {} between steps"),
    "slow_reader": _Part("a slow reader, after the last token", "lost {} to a slow reader"),
}
_OUTCOMES = {
    "aborted": "its client left",
    "expired": "its deadline passed",
    "unfinished": "has not ended",
    "lost": "was lost with its node",
    "error": "failed",
}
_LACKS = {"no_blocks": "KV blocks", "no_slot": "a slot", "no_budget": "token budget"}
_REASONS = {
    "no_blocks": "needs {needed} KV block(s); {available} are free or could be freed for it",
    "no_slot": "all {available} slots are taken, none by a worse class",
    "no_budget": "is owed {needed} token(s); the step's budget went to requests ahead of it",
    "behind": "{waits_for} ranks better and waits too",
    "prefill_interval": "decodes and prefill share only one step in {needed}",
    "beyond_window": "at least {available} older requests wait in its queue",
    "no_slack": "it makes the step {needed_ms} ms, and {waits_for} allows {available_ms} ms",
    "paced": "no prompt is pressed for time, so the step is kept to {available} tokens",
}
_OUTLOOKS = {
    "at_risk": " (set aside so that others meet their targets)",
    "late": " (late)",
    "early": " (early: its target is far off)",
}


class Others(NamedTuple):
    evictors: list[str]
    ahead: str  # the request behind which it waited longest
    lacked: str  # the reason why that one waited


def part(name: str) -> str:
    return _part(name).label


def answer(story: dict[str, Any], others: Others) -> str:
    clauses: list[str] = []
    outcome = story["outcome"]
    if outcome not in ("stop", "length"):
        why = f" ({story['detail'].rstrip('.')})" if story["detail"] else ""
        clauses.append(_OUTCOMES.get(outcome, outcome) + why * (outcome != "expired"))
    if not story["events"] and outcome in ("refused", "shed", "interrupted"):
        return clauses[0]
    delays = [piece for piece in _notable(story) if _part(piece["part"]).delay][:_MOST_DELAYS]
    clauses += (_delay(piece, story, others) for piece in delays)
    if evictions := sum(event["verdict"] == "preempted" for event in story["events"]):
        times = {1: "once", 2: "twice"}.get(evictions, f"{evictions} times")
        clauses.append(f"evicted {times} for {', '.join(others.evictors)}")
    if story["recomputed_tokens"]:
        clauses.append(f"recomputed {counted(story['recomputed_tokens'], 'token')}")
    own = [piece for piece in _notable(story) if piece["part"] in ("prefill", "decode", "running")]
    if own and 2 * sum(piece["seconds"] for piece in own) > story["latency_s"]:
        work = " and ".join(_own_work(piece, story) for piece in own)
        clauses.append(f"spent {work}" + ("" if delays or evictions else ", with no notable delay"))
    return "; ".join(clauses) or "ran without delay"


def advice(story: dict[str, Any]) -> str:
    cures = (_part(piece["part"]).cure or _cure_of_waiting(piece) for piece in _notable(story))
    cure = next(filter(None, cures), "")
    if not cure:
        return ""
    return f"To try another setting: kvplane replay --request {story['id']} {cure}"


def event(row: dict[str, Any]) -> str:
    if row["verdict"] == "granted":
        text = f"granted {counted(row.get('tokens', 0), 'token')}"
        return text + _OUTLOOKS["late"] * (row.get("outlook") == "late")
    times = {f"{name}_ms": f"{row.get(name, 0) / 1e6:.1f}" for name in ("needed", "available")}
    form = "deferred, {reason}: " + _REASONS.get(row.get("reason", ""), "see a later release")
    if row["verdict"] == "preempted":
        form = "preempted for {beneficiary}; the KV of {tokens} tokens is {kv}"
    cells = defaultdict(lambda: "?", row | times)
    return form.format_map(cells) + _OUTLOOKS.get(row.get("outlook", ""), "")


def _part(name: str) -> _Part:
    """A later release's scheduler may give a reason that has no name here."""
    return _PARTS.get(name) or _Part(f"waiting, as {name}", "waited {} for an unknown reason")


def _notable(story: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (piece for piece in story["split"] if piece["seconds"] >= _NOTABLE * story["latency_s"])


def _cure_of_waiting(piece: dict[str, Any]) -> str:
    return f"{_BLOCKS} {_SLOTS}" if piece["part"] == "behind" else ""


def _delay(piece: dict[str, Any], story: dict[str, Any], others: Others) -> str:
    clause = _part(piece["part"]).delay.format(duration(piece["seconds"]))
    if piece["part"] == "behind":
        lacked = f", which lacked {_LACKS[others.lacked]}" if others.lacked in _LACKS else ""
        return f"{clause} {others.ahead or 'a better-ranked request'}{lacked}"
    if piece["part"] == "neighbour_prefill" and story["neighbour"]:
        return f"{clause}, above all that of {story['neighbour']}"
    return clause


def _own_work(piece: dict[str, Any], story: dict[str, Any]) -> str:
    time = duration(piece["seconds"])
    if piece["part"] == "running":
        return f"{time} running"
    if piece["part"] == "prefill":
        return f"{time} on {counted(story['prompt_tokens'], 'prompt token')}"
    return f"{time} on {counted(story['output_tokens'] or 0, 'output token')}"
