"""Reads a trace in any of the formats of docs/traces.md, in one pass and in flat memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path

from kvplane.common.errors import UserError
from kvplane.tools.traces.audit_export import AuditExport, is_export
from kvplane.tools.traces.csv_file import csv_batches
from kvplane.tools.traces.json_file import is_json, json_batches, json_objects
from kvplane.tools.traces.scratch import Request, Requests, scratch_database
from kvplane.tools.traces.source import Hints, Source
from kvplane.tools.traces.table import Table
from kvplane.tools.traces.trace import Row, Trace, part_numbers

WHOLE = (Fraction(0), Fraction(1))


def read_trace(
    path: Path,
    hints: Hints | None = None,
    part: tuple[Fraction, Fraction] = WHOLE,
    most: int | None = None,
) -> Trace:
    """The first `most` requests of that part, from time 0. Ties keep the order of the file."""
    source = Source(path, hints or Hints())
    with closing(source.blocks()) as blocks, scratch_database() as database:
        requests = _load(source, blocks, database)
        if not (requests and requests.count):
            raise UserError(f"{path} holds no requests. Give it a row for each.")
        numbers = part_numbers(requests.count, *part)[:most]
        return _rows(numbers, requests.in_order(numbers))


def _load(source: Source, blocks: Iterator[str], database: sqlite3.Connection) -> Requests | None:
    top = next(blocks, "")
    if not top.strip():
        raise UserError(f"{source.path} is empty. Check that it was saved.")
    blocks = chain([top], blocks)
    if is_json(top):
        groups = json_objects(source, blocks)
        if not (objects := next(groups, None)):
            return None
        groups = chain([objects], groups)
        _, first_object = objects[0]
        if is_export(first_object):
            return AuditExport(source, database, chain.from_iterable(groups))
        batches = json_batches(source, groups)
    else:
        batches = csv_batches(source, blocks)
    first = next(batches, None)
    return first and Table(source, database, first, batches)


def _rows(numbers: range, requests: Iterable[Request]) -> Trace:
    names: dict[object, int] = {}
    rows: list[Row] = []
    start_ns = 0
    for number, request in zip(numbers, requests, strict=True):
        if not rows:
            start_ns = request.time_ns
        pieces = [*request.hash_ids]
        if len(pieces) * request.block_size < request.prompt_tokens or not pieces:
            pieces.append(("unshared", number))
        rows.append(
            Row(
                number=number,
                arrival_ns=request.time_ns - start_ns,
                prompt_tokens=request.prompt_tokens,
                output_tokens=request.output_tokens,
                pieces=tuple([names.setdefault(piece, len(names)) for piece in pieces]),
                piece_tokens=request.block_size,
                priority=request.priority,
                tenant=request.tenant,
            )
        )
    return rows
