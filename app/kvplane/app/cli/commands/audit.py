"""`kvplane audit verify`, `export` and `prune`"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
from tqdm import tqdm

from kvplane.app.settings.audit import ExportSettings, PruneSettings, VerifySettings
from kvplane.common.errors import UserError
from kvplane.common.reading import read_text
from kvplane.common.terminal import print_json, print_lines
from kvplane.common.words import counted
from kvplane.controlplane.audit.query.export import export
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.database import Database, reading
from kvplane.controlplane.audit.store.pruning import prune
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.audit.verify.chain import Findings, Head, verify
from kvplane.controlplane.audit.verify.redecide import Scrutiny

_MOST_FAULTS = 50
_COUNTS = (
    "epochs",
    "segments",
    "decisions",
    "replayed",
    "safety_only",
    "requests",
    "earlier_attempts",
    "events",
    "placements",
    "placements_replayed",
    "kept_rows",
)
_HEADS_CURE = "Give a file from `kvplane audit export --heads`."


def run(settings: VerifySettings | ExportSettings | PruneSettings) -> int:
    match settings:
        case VerifySettings():
            return _verify(settings)
        case ExportSettings():
            return _export(settings)
        case PruneSettings():
            return _prune(settings)


def _verify(settings: VerifySettings) -> int:
    heads = _read_heads(settings.heads) if settings.heads else []
    selection = Selection(node=settings.node, epoch=settings.epoch, since=settings.since)
    with reading(settings.db) as database, tqdm(unit=" segments", leave=False, disable=None) as bar:
        findings = verify(database, selection, heads, bar.update)
    if (settings.node or settings.epoch) and not findings.checked["epochs"] and not findings.faults:
        raise UserError("No epoch matches. `kvplane audit export --heads` lists them.")
    if settings.json:
        print_json(_as_json(findings))
    else:
        print_lines(_in_words(findings))
    return 1 if findings.faults else 0


def _as_json(findings: Findings) -> dict[str, object]:
    not_replayed = Counter[int]()
    for kind, count in findings.checked_by(Scrutiny.LASTING_RULES, Scrutiny.SAFETY).items():
        not_replayed[kind.version] += count
    return {name: found for name, found in vars(findings).items() if name != "decisions"} | {
        "checked": {name: findings.checked[name] for name in _COUNTS},
        "not_replayed": not_replayed,
        "safety_only": [
            {
                "policy": kind.policy,
                "package": kind.package or None,
                "version": kind.version,
                "decisions": count,
                "why": kind.why,
            }
            for kind, count in findings.checked_by(Scrutiny.SAFETY).items()
        ],
    }


def _in_words(findings: Findings) -> Iterator[str]:
    checked = findings.checked
    faults = findings.faults
    yield from (f"FAULT {fault}" for fault in faults[:_MOST_FAULTS])
    if len(faults) > _MOST_FAULTS:
        yield f"... and {len(faults) - _MOST_FAULTS:,} more, which --json lists."
    for gap in findings.gaps:
        lost = counted(gap["lost_entries"], "entry", "entries")
        yield (
            f"A gap: {gap['node']} could not record {lost} "
            f"before segment {gap['sequence']} of epoch {gap['epoch']}."
        )
    for epoch in findings.unsealed:
        yield (
            f"Epoch {epoch['epoch']} on {epoch['node']} is unsealed, and its record ends at "
            f"{str(epoch['last_at'])[:19]} UTC: the node still runs, or its tail may be missing."
        )
    for start in findings.begun_elsewhere:
        yield (
            f"Epoch {start['epoch']} on {start['node']} begins here at segment "
            f"{start['sequence']}. This database never got the earlier ones, so they are not "
            "checked: verify the database that was in use before."
        )
    for kind, count in findings.checked_by(Scrutiny.LASTING_RULES).items():
        yield (
            f"{counted(count, 'decision')} by {kind.policy} of policy version {kind.version}: "
            "checked, not replayed. The choice between swap and recompute is not checked."
        )
    for kind, count in findings.checked_by(Scrutiny.SAFETY).items():
        source = kind.package or f"policy version {kind.version}"
        yield (
            f"{counted(count, 'decision')} by {kind.policy} of {source}: "
            f"checked for safety only. {kind.why}"
        )
    for column, count in sorted(findings.unknown_columns.items()):
        yield (
            f"{counted(count, 'decision')} with the column {column}, which this release does not "
            "know: kept, not checked. Upgrade kvplane here to check it."
        )
    if placements := checked["placements"]:
        again = checked["placements_replayed"]
        rest = " The others are of another version of the rule, and checked for safety only."
        rest *= again < placements
        yield f"{counted(placements, 'placement')}: {again:,} replayed.{rest}"
    if checked["kept_rows"]:
        yield f"{counted(checked['kept_rows'], 'row')} of pruned segments: checked by checksum."
    nouns = ("epoch", "segment", "request", "event", "decision")
    seen = ", ".join(counted(checked[f"{noun}s"], noun) for noun in nouns)
    verdict = counted(len(faults), "fault") if faults else "No faults"
    yield f"{verdict} in {seen} ({checked['replayed']:,} replayed)."


class _HeadLine(msgspec.Struct):
    type: str
    epoch: str = ""
    segments: int = 0
    head: str = ""


def _read_heads(path: Path) -> list[Head]:
    heads = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_HeadLine)
            if line.type != "epoch":
                continue
            named = line.epoch and line.epoch.isprintable()
            if not (named and line.head and 0 < line.segments < 2**63):
                raise ValueError("it needs an epoch, its segments and its head")
            heads.append(Head(line.epoch, line.segments, bytes.fromhex(line.head)))
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: {error}. {_HEADS_CURE}") from None
    if not heads:
        raise UserError(f"{path} holds no chain head. {_HEADS_CURE}")
    return heads


def _export(settings: ExportSettings) -> int:
    selection = settings.to_selection()
    with reading(settings.db) as database:
        for line in export(database, selection, settings.heads):
            print_json(line)
    return 0


def _prune(settings: PruneSettings) -> int:
    retention = Retention(segments=settings.older_than, requests=settings.requests_older_than)
    if retention.requests is not None and retention.requests < settings.older_than:
        raise UserError(
            "A request's row stays as long as its segment. Raise --requests-older-than, "
            "or lower --older-than."
        )
    with closing(Database(settings.db, create=False)) as database:
        database.require_current()
        removed = prune(database, retention)
    nouns = ("segment", "request", "event")
    print(f"Pruned {', '.join(counted(removed[f'{noun}s'], noun) for noun in nouns)}.")
    return 0
