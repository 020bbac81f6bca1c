"""The sentences of a story. They hold callers' text as it came; whoever shows them escapes it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvplane.common.words import counted, duration
from kvplane.controlplane.audit.query.waits import Wait, Waits

# A delay is worth a mention from this fraction of the latency.
_NOTABLE = 0.05
_THREAD_START_S = 0.1  # a job may wait this long for a free thread to wake
_MOST_DELAYS = 3
_MOST_NAMED = 3


class _Part(NamedTuple):
    label: str
    delay: str = ""  # as a clause of the answer; empty for a part that has none of its own
    is_deferral: bool = False


def _deferral(label: str, delay: str) -> _Part:
    return _Part(label, delay, is_deferral=True)


_OWN_WORK = ("encoding", "prefill", "drafting", "decode", "running")
_PARTS = {
    "prefill": _Part("computing its prompt"),
    "decode": _Part("computing its output"),
    "encoding": _Part("encoding its images"),
    "drafting": _Part("making the drafts of its steps"),
    "running": _Part("running"),
    "fetching": _Part("fetching its images", "took {} to fetch its images"),
    "images_queue": _Part("waiting for the image decoder", "waited {} for the image decoder"),
    "images": _Part("decoding its images", "took {} to decode its images"),
    "tokenizing_queue": _Part("waiting to be tokenised", "waited {} to be tokenised"),
    "tokenizing": _Part("tokenising its prompt", "took {} to be tokenised"),
    "grammar_queue": _Part(
        "waiting for the grammar compiler", "waited {} for the grammar compiler"
    ),
    "grammar": _Part("compiling its grammar", "took {} to compile its grammar"),
    "earlier_attempts": _Part(
        "on earlier nodes, and between them", "lost {} on earlier nodes and between them"
    ),
    "resuming": _Part(
        "computing the KV that its last node had", "lost {} computing its KV again on this node"
    ),
    "no_node": _Part("in the router, without a node", "spent {} in the router, without a node"),
    "intake": _Part("getting to its first verdict", "spent {} before any verdict"),
    "no_blocks": _deferral("waiting for KV blocks", "waited {} for KV blocks"),
    "no_slot": _deferral("waiting for a slot", "waited {} for a slot"),
    "no_budget": _deferral(
        "waiting for a share of the token budget", "waited {} for a share of the token budget"
    ),
    "no_encoder_budget": _deferral(
        "waiting for the image encoder", "waited {} for the image encoder"
    ),
    "behind": _deferral("waiting behind better-ranked requests", "waited {} behind"),
    "prefill_interval": _deferral(
        "waiting for the prefill interval", "waited {} for the prefill interval"
    ),
    "beyond_window": _deferral("waiting far back in its queue", "waited {} behind"),
    "no_slack": _deferral(
        "yielding to others' targets", "waited {} for the sake of others' targets"
    ),
    "paced": _deferral("waiting while prefill was paced", "waited {} while prefill was paced"),
    "preempted": _deferral("the steps that evicted it", "lost {} in steps that evicted it"),
    "recompute": _Part("computing evicted KV again"),
    "swap": _Part("copying KV to and from swap space", "lost {} to swapping"),
    "neighbour_prefill": _Part("neighbours' prefill", "lost {} to neighbours' prefill"),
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
    "moved": "was moved to a node, which has yet to ship its record",
}
_RESOURCES = {
    "slots": "the slots",
    "blocks": "the KV blocks",
    "budget": "the token budget",
    "encoder": "the image encoder",
    "room": "the slots and KV blocks",
    "prefill": "others' prefill",
}
_PREPARED = {"tokenizing_queue": "prompts", "grammar_queue": "grammars", "images_queue": "images"}
_REASONS = {
    "no_blocks": "needs {needed} KV block(s); {available} are free or could be freed for it",
    "no_slot": "all {available} slots are taken, none by a request that it may evict",
    "no_budget": "is owed {needed} token(s); the step's budget went to requests ahead of it",
    "no_encoder_budget": (
        "its next image span has {needed} token(s); the encoder has room for {available} more "
        "in this step"
    ),
    "behind": "in this step, {waits_for} ranks better and waits too",
    "prefill_interval": "decodes and prefill share only one step in {needed}",
    "beyond_window": "at least {available} requests wait ahead of it",
    "no_slack": "it makes the step {needed_ms} ms, and {waits_for} allows {available_ms} ms",
    "paced": "no prompt is pressed for time, so the step is kept to {available} tokens",
}
_WHYS = {
    "only_node": "no other node could take it",
    "least_loaded": "it delays other requests least there",
    "drain": "its node drains",
    "hand_over": "its node only prefills",
    "room": "its node lacks room for it",
}
_OUTLOOKS = {
    "at_risk": " (set aside so that others meet their targets)",
    "late": " (late)",
    "early": " (early: its target is far off)",
}


def part(name: str) -> str:
    return _part(name).label


def is_deferral(name: str) -> bool:
    return _part(name).is_deferral


def notable(story: dict[str, Any], pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [piece for piece in pieces if piece["seconds"] >= _NOTABLE * story["latency_s"]]


def answer(story: dict[str, Any], waits: Waits, evictors: list[str], *, is_silent: bool) -> str:
    """`is_silent`: nothing has been heard of its node for long."""
    clauses: list[str] = []
    outcome = story["outcome"]
    if outcome == "unfinished" and is_silent:
        clauses.append("its node fell silent")
    elif outcome not in ("stop", "length"):
        why = f" ({story['detail'].rstrip('.')})" if story["detail"] else ""
        clauses.append(_OUTCOMES.get(outcome, outcome) + why * (outcome != "expired"))
    if story["earlier_tokens"] and story["events"]:
        earlier = counted(story["earlier_tokens"], "token")
        away = [piece for piece in story["split"] if piece["part"] == "earlier_attempts"]
        took = f", which took {_seconds(away[0])}" if away else ""
        clauses.append(f"came to {story['node']} after {earlier} elsewhere{took}")
    delays = _delays(story)
    clauses += (_delay(piece, waits) for piece in delays)
    clauses += _chief_holder(story, waits)
    if evictions := sum(event["verdict"] == "preempted" for event in story["events"]):
        times = {1: "once", 2: "twice"}.get(evictions, f"{evictions} times")
        clauses.append(f"evicted {times} for {', '.join(evictors)}")
    if story["recomputed_tokens"]:
        clauses.append(f"recomputed {counted(story['recomputed_tokens'], 'token')}")
    own = [piece for piece in notable(story, story["split"]) if piece["part"] in _OWN_WORK]
    own_s = sum(piece["seconds"] for piece in own)
    if 2 * own_s > story["latency_s"]:
        # `running` hides what it lost to others as it ran, and small delays add up.
        is_divided = own[0]["part"] != "running"
        is_smooth = is_divided and not clauses and own_s >= (1 - 2 * _NOTABLE) * story["latency_s"]
        work = " and ".join(_own_work(piece, story) for piece in own)
        clauses.append(f"spent {work}" + ", with no notable delay" * is_smooth)
    return "; ".join(clauses) or "no one part of its time stands out"


def holders(story: dict[str, Any], waits: Waits) -> Iterator[str]:
    """A note for each notable wait."""
    for wait in notable(story, waits.causes):
        if not wait["requests"]:
            continue
        tenants = [f"tenant {each['tenant']} {_seconds(each)}" for each in wait["tenants"]]
        large = (each for each in wait["requests"] if each["seconds"] >= _NOTABLE * wait["seconds"])
        named = ", ".join([f"{each['id']} {_seconds(each)}" for each in large][:_MOST_NAMED])
        rest = {
            "other tenants": wait["other_tenants_s"] + _total(wait["tenants"][_MOST_NAMED:]),
            "nobody on record": wait["unattributed_s"],
        }
        shares = tenants[:_MOST_NAMED] + [f"{who} {duration(s)}" for who, s in rest.items() if s]
        what = _RESOURCES[wait["resource"]]
        cause = what if wait["resource"] == "prefill" else f"those who held {what}"
        largest = f" The largest shares: {named}." if named else ""
        yield f"{_seconds(wait)} went to {cause}: {', '.join(shares)}.{largest}"


def before_the_queue(story: dict[str, Any]) -> Iterator[str]:
    """The audit does not say who had the threads, but their rule leaves only two causes."""
    for piece in notable(story, story["split"]):
        if (jobs := _PREPARED.get(piece["part"])) and piece["seconds"] > _THREAD_START_S:
            yield (
                f"{_seconds(piece)} went to other {jobs} of tenant {story['tenant']}, which take "
                "turns on one thread, or to those of two other tenants at once."
            )


def earlier_attempt(row: dict[str, Any]) -> str:
    where = f"Attempt {row['attempt']}, on {row['node']},"
    if row["output_tokens"] is None:
        return f"{where} has no end on record: its node died, or has yet to ship it."
    why = f" ({row['detail'].rstrip('.')})" if row["detail"] else ""
    return f"{where} ended as {row['outcome']}{why} at {counted(row['output_tokens'], 'token')}."


def placement(row: dict[str, Any]) -> str:
    is_move = row["verdict"] == "moved"
    other = row.get("runner_up")
    where = f"from {other} to" if is_move and other else "to" if is_move else "on"
    clauses = [_WHYS[row["why"]]] if row["why"] in _WHYS else []
    if row["cached_tokens"] and not is_move:  # a move counts the KV that it brings
        known = counted(row["known_tokens"], "token")
        clauses.append(f"{row['cached_tokens']:,} of {known} cached there")
    token = "first" if row["verdict"] == "placed" else "next"
    expected = f"{token} token expected in {duration(row['expected_ns'] / 1e9)}"
    if other and row["why"] not in ("drain", "hand_over"):  # then staying was no choice
        expected += f", against {duration(row['runner_up_expected_ns'] / 1e9)} on {other}"
    own = " (the router decided, as no scheduler answered)" * row["fallback"]
    return f"{row['verdict']} {where} {row['node']}: {'; '.join([*clauses, expected])}{own}"


def event(row: dict[str, Any]) -> str:
    if row["verdict"] == "granted":
        text = f"granted {counted(row.get('tokens', 0), 'token')}"
        return text + _OUTLOOKS["late"] * (row.get("outlook") == "late")
    times = {f"{name}_ms": f"{row.get(name, 0) / 1e6:.1f}" for name in ("needed", "available")}
    form = "deferred, {reason}: " + _REASONS.get(row.get("reason", ""), "see a later release")
    if row["verdict"] == "preempted":
        form = "preempted for {beneficiary}; the KV of {tokens} tokens is {kv}"
    cells = defaultdict(lambda: "?", row | times)
    if row.get("available", 0) < 0:  # the residents still need more than is free
        cells["available"] = 0
    return form.format_map(cells) + _OUTLOOKS.get(row.get("outlook", ""), "")


def _part(name: str) -> _Part:
    """A later release's scheduler may give a reason that has no name here."""
    return _PARTS.get(name) or _deferral(f"waiting, as {name}", "waited {} for an unknown reason")


def _seconds(piece: dict[str, Any]) -> str:
    return duration(piece["seconds"])


def _total(pieces: list[dict[str, Any]]) -> float:
    return float(sum(piece["seconds"] for piece in pieces))


def _delays(story: dict[str, Any]) -> list[dict[str, Any]]:
    """The longest few. The two ways of waiting behind others count as one."""
    seconds = defaultdict[str, float](float)
    for piece in story["split"]:
        seconds["behind" if piece["part"] == "beyond_window" else piece["part"]] += piece["seconds"]
    if not story["events"] and story["outcome"] in ("refused", "shed", "interrupted"):
        seconds.pop("intake", None)  # it was turned away at once
    if story["earlier_tokens"]:
        seconds.pop("earlier_attempts", None)  # that time gave it tokens
    delays = [{"part": name, "seconds": s} for name, s in seconds.items() if _part(name).delay]
    return sorted(notable(story, delays), key=lambda piece: -piece["seconds"])[:_MOST_DELAYS]


def _delay(piece: dict[str, Any], waits: Waits) -> str:
    clause = _part(piece["part"]).delay.format(_seconds(piece))
    if piece["part"] == "behind":
        return f"{clause} {_ahead(waits)}"
    if piece["part"] == "neighbour_prefill":
        for wait in (each for each in waits.causes if each["resource"] == "prefill"):
            if request := _majority(wait, "requests"):
                return f"{clause}, above all that of {request['id']}"
            if tenant := _majority(wait, "tenants"):
                return f"{clause}, above all that of tenant {tenant['tenant']}"
    return clause


def _ahead(waits: Waits) -> str:
    if not waits.ahead:
        return "better-ranked requests"
    count = len(waits.ahead)
    tenants = Counter(other.tenant for other in waits.ahead)
    [(tenant, most)] = tenants.most_common(1)
    if waits.sole_ahead:
        return f"{waits.sole_ahead}, of tenant {tenant}"
    many = (
        counted(count, "request")
        if count < 10
        else f"about {int(float(f'{count:.2g}')):,} requests"
    )
    if most == count:
        return f"{many} of tenant {tenant}"
    if 2 * most > count:
        return f"{many}, mostly of tenant {tenant}"
    return f"{many} of {counted(len(tenants), 'tenant')}"


def _chief_holder(story: dict[str, Any], waits: Waits) -> Iterator[str]:
    """Of what it waited longest for, if that is another tenant."""
    causes = [each for each in notable(story, waits.causes) if each["resource"] != "prefill"]
    for wait in (each for each in causes[:1] if each["resource"] != "room"):
        if (tenant := _majority(wait, "tenants")) and tenant["tenant"] != story["tenant"]:
            yield (
                f"tenant {tenant['tenant']} held most of {_RESOURCES[wait['resource']]} "
                f"({tenant['seconds'] / wait['seconds']:.0%})"
            )


def _majority(wait: Wait, kind: str) -> dict[str, Any] | None:
    return next((each for each in wait[kind] if 2 * each["seconds"] > wait["seconds"]), None)


def _own_work(piece: dict[str, Any], story: dict[str, Any]) -> str:
    time = duration(piece["seconds"])
    if piece["part"] == "running":
        return f"{time} running"
    if piece["part"] == "encoding":
        return f"{time} encoding its images"
    if piece["part"] == "drafting":
        return f"{time} drafting"
    if piece["part"] == "prefill":
        tokens = story["prompt_tokens"] - (story["cached_tokens"] or 0)
        kind = "uncached prompt token" if story["cached_tokens"] else "prompt token"
        whole = "" if story["ttft_s"] is not None else "some of "
        return f"{time} on {whole}{counted(tokens, kind)}"
    tokens = (story["output_tokens"] or 0) - (story["earlier_tokens"] or 0)
    drafts = ""
    if story["drafted_tokens"]:
        drafts = f" ({story['accepted_tokens']:,} accepted of {story['drafted_tokens']:,} drafted)"
    return f"{time} on {counted(tokens, 'output token')}{drafts}"
