"""`kvplane requests`"""

import sys
from typing import Any

from kvplane.app.settings.audit import RequestsSettings
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import duration
from kvplane.controlplane.audit.query import listing
from kvplane.controlplane.audit.query.totals import totals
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
_IF_ANY = {"drafted": "drafted_tokens", "accepted": "accepted_tokens", "image": "image_tokens"}
_LIST_TEXT_COLUMNS = 6
_TOTALS = {
    "requests": "requests",
    "completed": "completed",
    "delay caused": "delay_caused_s",
    "to others": "delay_to_others_s",
    "waited": "waited_s",
    "slot time": "slot_s",
    "block time": "block_s",
    "prompt": "prompt_tokens",
    "cached": "cached_tokens",
    "output": "output_tokens",
    "of tokens": "share",
    "evicted": "preemptions",
    "TTFT p50": "p50_ttft_s",
    "TTFT p99": "p99_ttft_s",
    "latency p50": "p50_latency_s",
    "latency p99": "p99_latency_s",
}


def run(settings: RequestsSettings) -> int:
    equal = {name: getattr(settings, name) for name in ("tenant", "service_class", "outcome")}
    selection = settings.to_selection()
    wanted = listing.conditions(selection, equal, settings.slower_than)
    limit = settings.limit + 1 if settings.limit else None  # one more shows that there are more
    with reading(settings.db) as database:
        if settings.group_by or settings.bucket:
            by = settings.group_by and _COLUMNS.get(settings.group_by, settings.group_by)
            rows = totals(database, selection, wanted, by, settings.bucket)
            headings = {"from (UTC)": "bucket"} if settings.bucket else {}
            headings |= {settings.group_by: by} if settings.group_by and by else {}
            left = range(len(headings))
            headings |= _TOTALS
        else:
            rows = listing.listed(database, wanted, settings.sort, limit)
            used = {title: name for title, name in _IF_ANY.items() if any(r[name] for r in rows)}
            headings = _LIST | used
            left = range(_LIST_TEXT_COLUMNS)
    shown = rows[: settings.limit or None]
    if settings.json:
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
    if name == "bucket":
        return format(value, "%Y-%m-%d %H:%M:%S.%f")[:-3].removesuffix(".000")
    form = {"arrived_at": "%Y-%m-%d %H:%M:%S", "share": ".0%"}.get(name)
    return format(value, form or ("," if isinstance(value, int) else ""))
