"""What a simulated run came to, as JSON and as a table."""

from collections.abc import Iterator
from typing import Any

from kvplane.common.terminal import aligned
from kvplane.common.words import counted, duration
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.tools.simulator.attainment import PERCENTILES, Percentiles, Scoreboard, as_percent
from kvplane.tools.simulator.simulator import COMPLETED, Run
from kvplane.tools.traces.trace import NS_PER_S, Trace, mean_rate


def as_json(trace: Trace, run: Run) -> dict[str, Any]:
    duration_s = run.ended_ns / NS_PER_S
    return {
        "requests": len(trace),
        "completed": sum(run.outcomes[outcome] for outcome in COMPLETED),
        "refused": run.outcomes[Outcome.REFUSED],
        "shed": run.outcomes[Outcome.SHED],
        "expired": run.outcomes[Outcome.EXPIRED],
        "preemptions": run.preemptions,
        "swaps": run.swaps,
        "moves": run.moves,
        "steps": run.steps,
        "rate": mean_rate(trace),
        "duration_s": duration_s,
        "prompt_tokens": run.prompt_tokens,
        "cached_tokens": run.cached_tokens,
        "recomputed_tokens": run.recomputed_tokens,
        "output_tokens": run.output_tokens,
        "drafted_tokens": run.drafted_tokens,
        "accepted_tokens": run.accepted_tokens,
        "encoded_tokens": run.encoded_tokens,
        "output_tokens_per_s": run.output_tokens / duration_s if duration_s else 0.0,
        "goodput": run.scoreboard.attained / duration_s if duration_s else 0.0,
        "sustained": run.scoreboard.sustained,
        "broken_rules": run.scoreboard.broken_rules(),
        **run.scoreboard.as_json(),
    }


def in_words(trace: Trace, run: Run) -> str:
    facts = as_json(trace, run)
    pace = "all at once" if facts["rate"] is None else f"at {facts['rate']:.4g} a second"
    ends = ", ".join(
        f"{facts[end]:,} {end}"
        for end in ("completed", "refused", "shed", "expired")
        if facts[end] or end == "completed"
    )
    lines = [
        f"Simulated {len(trace):,} requests {pace}, over {facts['duration_s']:,.1f} s: {ends}."
    ]
    if run.first_failure:
        lines.append(f"The first that failed was told: {run.first_failure}")
    lines += [
        f"{run.output_tokens:,} output tokens ({facts['output_tokens_per_s']:,.1f} a second) in "
        f"{run.steps:,} steps. The cache served {run.cached_tokens:,} of {run.prompt_tokens:,} "
        "prompt tokens.",
        f"{run.preemptions:,} preemptions, {run.swaps:,} swaps, "
        f"{run.recomputed_tokens:,} tokens recomputed."
        + f" {counted(run.moves, 'move')} from node to node."
        * bool(run.moves),
        *_drafts_and_images(run),
        f"{run.scoreboard.attained:,} met their targets, a goodput of {facts['goodput']:.4g} a "
        "second over the whole run.",
        *verdict(run.scoreboard),
        "",
        *class_table(run.scoreboard),
    ]
    return "\n".join(lines)


def _drafts_and_images(run: Run) -> Iterator[str]:
    if run.drafted_tokens:
        share = run.accepted_tokens / run.drafted_tokens
        yield (
            f"{counted(run.drafted_tokens, 'token')} drafted, "
            f"{run.accepted_tokens:,} accepted ({share:.0%})."
        )
    if run.encoded_tokens:
        yield f"{counted(run.encoded_tokens, 'token')} of images encoded."


def verdict(scoreboard: Scoreboard) -> list[str]:
    if scoreboard.sustained:
        return ["This run is sustained."]
    broken = scoreboard.broken_rules()
    return [
        "This run is not sustained:",
        *(f"  {name}: {'; '.join(rules)}." for name, rules in broken.items()),
    ]


def class_table(scoreboard: Scoreboard) -> list[str]:
    shares = list(PERCENTILES)
    rows = [["class", "requests", "attained", "TTFT target", *shares, "TPOT target", *shares]]
    reports = scoreboard.by_class()
    for targets in scoreboard.classes:
        report = reports[targets.name]
        rows.append(
            [
                targets.name,
                f"{report.requests:,}",
                as_percent(report.attainment),
                *_durations(targets.ttft_ns, report.ttft_s),
                *_durations(targets.tpot_ns, report.tpot_s),
            ]
        )
    return aligned(rows)


def _durations(target_ns: int, percentiles: Percentiles) -> list[str]:
    return [duration(seconds) for seconds in (target_ns / NS_PER_S, *percentiles.values())]
