"""`kvplane requests`"""

import sys
from argparse import Namespace
from typing import Any

from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import duration
from kvplane.controlplane.audit.query import listing
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.database import reading

_COLUMNS = {"class": "service_class"}
_LIST = {
    "id": "id",
    "arrived (UTC)": "arrived_at",
    "node": "node",
    "tenant": "tenant",
    "class": "service_class",
    "outcome": "outcome",
    "prompt": "prompt_tokens",
    "output": "output_tokens",
    "TTFT": "ttft_s",
    "latency": "latency_s",
    "evicted": "preemptions",
}
_LIST_TEXT_COLUMNS = 6
_TOTALS = {
    "requests": "requests",
    "completed": "completed",
    "prompt": "prompt_tokens",
    "cached": "cached_tokens",
    "output": "output_tokens",
    "share": "share",
    "evicted": "preemptions",
    "mean TTFT": "mean_ttft_s",
    "max latency": "max_latency_s",
}


def run(args: Namespace) -> int:
    equal = {name: getattr(args, name) for name in ("tenant", "service_class", "outcome")}
    selection = Selection(args.node, args.epoch, args.since, args.until)
    wanted = listing.Filter(selection, equal, args.slower_than)
    limit = args.limit + 1 if args.limit else None  # one more shows that there are more
    with reading(args.db) as database:
        if args.group_by:
            by = _COLUMNS.get(args.group_by, args.group_by)
            rows = listing.grouped(database, wanted, by, limit)
            headings, left = {args.group_by: by} | _TOTALS, range(1)
        else:
            rows = listing.listed(database, wanted, args.sort, limit)
            headings, left = _LIST, range(_LIST_TEXT_COLUMNS)
    shown = rows[: args.limit or None]
    if args.json:
        for row in shown:
            print_json(row)
    elif shown:
        cells = [[_cell(name, row[name]) for name in headings.values()] for row in shown]
        print_lines(aligned([list(headings), *cells], left))
    else:
        print("No request matches.")
    if len(rows) > len(shown):
        print(f"These are the first {len(shown)}. --limit 0 shows all.", file=sys.stderr)
    return 0


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name.endswith("_s"):
        return duration(value)
    form = {"arrived_at": "%Y-%m-%d %H:%M:%S", "share": ".0%"}.get(name)
    return format(value, form or ("," if isinstance(value, int) else ""))
