"""The requests of `kvplane audit export`, as the demand that its nodes were offered."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeVar

import msgspec

from kvplane.common.words import counted
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT, Outcome
from kvplane.tools.traces.lengths import MOST_TOKENS
from kvplane.tools.traces.scratch import Request
from kvplane.tools.traces.source import Source
from kvplane.tools.traces.trace import PIECE_TOKENS

Shape = TypeVar("Shape")
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _RequestLine(msgspec.Struct):
    id: str
    node: str
    epoch: str
    arrived_at: Annotated[datetime, msgspec.Meta(tz=True)]
    prompt_tokens: _Tokens
    max_tokens: _Integer
    priority: _Integer
    outcome: str
    tenant: str = DEFAULT_TENANT
    output_tokens: _Tokens | None = None
    cached_tokens: _Tokens | None = None

    @property
    def has_own_length(self) -> bool:
        """The model or the client ended it, and not the node."""
        left_early = self.outcome == Outcome.ABORTED and bool(self.output_tokens)
        return left_early or self.outcome in (Outcome.STOP, Outcome.LENGTH)


class _ArrivalLine(msgspec.Struct):
    id: str
    epoch: str = ""
    prefix_hashes: str = ""


class _Limits(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1)]


class _Snapshot(msgspec.Struct):
    limits: _Limits


class _StepLine(msgspec.Struct):
    epoch: str
    snapshot: _Snapshot


def is_export(first: dict[str, Any]) -> bool:
    return "epoch" in first and first.get("type") in ("epoch", "request")


class AuditExport:
    def __init__(
        self,
        source: Source,
        database: sqlite3.Connection,
        objects: Iterable[tuple[int, dict[str, Any]]],
    ) -> None:
        self._source = source
        self._database = database
        self._block_sizes: dict[str, int] = {}  # by epoch
        self._nodes: set[str] = set()
        self._outputs = Counter[int]()  # of the requests that have their own length
        self._left_out = 0
        # The keys let exports that overlap be joined.
        database.execute("CREATE TABLE requests (id PRIMARY KEY, epoch, arrived_us, line)")
        # A resumed request arrives on several nodes, each of which has hashes of its own.
        database.execute("CREATE TABLE arrivals (id, epoch, hashes, PRIMARY KEY (id, epoch))")
        for line, entry in objects:
            match entry.get("type"):
                case "request":
                    self._add_request(self._checked(line, entry, _RequestLine))
                case "arrival":
                    arrival = self._checked(line, entry, _ArrivalLine)
                    row = (arrival.id, arrival.epoch, arrival.prefix_hashes)
                    database.execute("REPLACE INTO arrivals VALUES (?, ?, ?)", row)
                case "step" if "snapshot" in entry:
                    step = self._checked(line, entry, _StepLine)
                    self._block_sizes[step.epoch] = step.snapshot.limits.block_size
        database.execute("CREATE INDEX in_order ON requests (arrived_us)")
        [self.count] = database.execute("SELECT count(*) FROM requests").fetchone()
        if self._left_out:
            source.note(f"Left out {counted(self._left_out, 'request')} that could never run.")
        if len(self._nodes) > 1:
            source.note(
                f"The requests of {len(self._nodes)} nodes are taken together. "
                "For one node's, export with --node."
            )

    def in_order(self, numbers: range) -> Iterator[Request]:
        query = """
            SELECT arrived_us, line, hashes FROM requests LEFT JOIN arrivals USING (id, epoch)
            ORDER BY arrived_us, requests.rowid LIMIT ?, ?
        """
        typical = _median(self._outputs)
        cut_short = 0
        unshared = 0
        for arrived_us, line, hashes in self._database.execute(
            query, (numbers.start, len(numbers))
        ):
            request = msgspec.json.decode(line, type=_RequestLine)
            output = request.output_tokens or 0
            if not request.has_own_length:
                output = min(max(output + 1, typical or request.max_tokens), request.max_tokens)
                cut_short += 1
            block_size = self._block_sizes.get(request.epoch)
            ids = _split(hashes or "", request.prompt_tokens // block_size) if block_size else []
            unshared += bool(request.cached_tokens and not ids)
            yield Request(
                time_ns=arrived_us * 1000,
                prompt_tokens=request.prompt_tokens,
                output_tokens=output,
                hash_ids=ids,
                block_size=block_size or PIECE_TOKENS,
                priority=request.priority,
                tenant=request.tenant,
            )
        if cut_short:
            length = f"the others' median of {typical:,} tokens" if typical else "their max_tokens"
            self._source.note(
                f"The output of {counted(cut_short, 'request')} that never finished is taken to be "
                f"{length}."
            )
        if unshared:
            self._source.note(
                f"The prefix hashes of {counted(unshared, 'request')} that hit the cache are not "
                "in the export, so here they share nothing."
            )

    def _add_request(self, request: _RequestLine) -> None:
        if request.outcome == Outcome.REFUSED or not request.prompt_tokens:
            self._left_out += 1
            return
        self._nodes.add(request.node)
        if request.has_own_length:
            self._outputs[request.output_tokens or 0] += 1
        arrived_us = (request.arrived_at - _EPOCH) // timedelta(microseconds=1)
        row = (request.id, request.epoch, arrived_us, msgspec.json.encode(request))
        self._database.execute("REPLACE INTO requests VALUES (?, ?, ?, ?)", row)

    def _checked(self, line: int, entry: dict[str, Any], shape: type[Shape]) -> Shape:
        try:
            return msgspec.convert(entry, shape, strict=False)
        except msgspec.ValidationError as error:
            cure = "Give the output of `kvplane audit export` as it is."
            raise self._source.error(line, f"{error}. {cure}") from None


def _split(hashes: str, blocks: int) -> list[str]:
    """One hash for each full block. Their width depends on the record's format."""
    width = len(hashes) // blocks if blocks else 0
    return [hashes[block * width : (block + 1) * width] for block in range(blocks)] if width else []


def _median(counts: Counter[int]) -> int:
    """The lower median, or 0 of nothing."""
    left = counts.total() / 2
    for value in sorted(counts):
        left -= counts[value]
        if left <= 0:
            return value
    return 0
