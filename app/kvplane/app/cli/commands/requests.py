"""`kvplane requests`"""

import sys
from typing import Any

from kvplane.app.settings.audit import RequestsSettings
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import duration
from kvplane.controlplane.audit.query import listing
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


def run(settings: RequestsSettings) -> int:
    equal = {name: getattr(settings, name) for name in ("tenant", "service_class", "outcome")}
    wanted = listing.conditions(settings.to_selection(), equal, settings.slower_than)
    limit = settings.limit + 1 if settings.limit else None  # one more shows that there are more
    with reading(settings.db) as database:
        if settings.group_by:
            by = _COLUMNS.get(settings.group_by, settings.group_by)
            rows = listing.grouped(database, wanted, by, limit)
            headings = {settings.group_by: by} | _TOTALS
            left = range(1)
        else:
            rows = listing.listed(database, wanted, settings.sort, limit)
            headings = _LIST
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
    form = {"arrived_at": "%Y-%m-%d %H:%M:%S", "share": ".0%"}.get(name)
    return format(value, form or ("," if isinstance(value, int) else ""))
