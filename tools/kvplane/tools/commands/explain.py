"""`kvplane explain`"""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from typing import Any

from kvplane.controlplane.audit.database import Database
from kvplane.controlplane.audit.story import Story, stories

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


def run(args: Namespace) -> int:
    with closing(Database(args.db, create=False)) as database:
        database.require_current()
        found = stories(database, args.id)
    if args.json:
        for story in found:
            print(json.dumps(story, default=datetime.isoformat))
    else:
        print("\n\n".join("\n".join(_tell(story)) for story in found))
    return 0


def _tell(story: Story) -> Iterator[str]:
    def since_arrival(moment: datetime) -> str:
        return f"{(moment - story['arrived_at']).total_seconds():.3f} s"

    alias = f" (the caller's {story['alias']!r})" if story["alias"] else ""
    yield f"{story['id']}{alias}: {story['outcome']}"
    yield (
        f"  Arrived {story['arrived_at']:%Y-%m-%d %H:%M:%S} UTC on {story['node']} from tenant "
        f"{story['tenant']!r} with priority "
        f"{story['priority']}, {story['prompt_tokens']} prompt tokens and max_tokens "
        f"{story['max_tokens']}."
    )
    if story["detail"]:
        yield f"  {story['detail']}"
    if story["first_token_at"]:
        first, end = since_arrival(story["first_token_at"]), since_arrival(story["ended_at"])
        yield f"  First of {story['output_tokens']} tokens after {first}, end after {end}."
    if story["cached_tokens"]:
        yield f"  {story['cached_tokens']} prompt tokens came from the prefix cache."
    if story["preemptions"]:
        times = "once" if story["preemptions"] == 1 else f"{story['preemptions']} times"
        swaps = f" ({story['swaps']} by swapping)" if story["swaps"] else ""
        yield f"  Evicted {times}{swaps}; {story['recomputed_tokens']} tokens were computed again."
    if story["events"]:
        yield ""
    for event in story["events"]:
        if skipped := event["coalesced"]:
            yield f"  {'':>21}  ({skipped} more changes between granted and deferred)"
        what = _describe(event)
        if event["verdict"] != "granted" or event.get("outlook") == "late":
            what += _OUTLOOKS.get(event.get("outlook"), "")
        yield f"  {since_arrival(event['at']):>9}  step {event['step']:<5}  {what}"


def _describe(event: dict[str, Any]) -> str:
    if event["verdict"] == "granted":
        return f"granted {event['tokens']} token{'s' * (event['tokens'] != 1)}"
    if event["verdict"] == "preempted":
        return "preempted for {beneficiary}; the KV of {tokens} tokens is {kv}".format(**event)
    times = {f"{name}_ms": f"{event.get(name, 0) / 1e6:.1f}" for name in ("needed", "available")}
    return f"deferred, {event['reason']}: {_REASONS[event['reason']].format(**event, **times)}"
