"""The rows of a CSV file, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from kvplane.common.reading import plain_name
from kvplane.tools.traces.layout import ROLES, Batch, find_layout
from kvplane.tools.traces.source import Source

Cells = list[str]

BATCH_ROWS = 1024

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#{4,}")


def csv_batches(source: Source, blocks: Iterator[str]) -> Iterator[Batch]:
    lines = chain.from_iterable(map(io.StringIO, blocks))
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    delimiter, header_line, header = _find_header(source, top)
    layout = find_layout(header, source, header_line, is_json=False)._replace(delimiter=delimiter)
    places = [header.index(name) for name in layout.names.values()]
    reader = csv.reader(chain(top[header_line:], lines), delimiter=delimiter, skipinitialspace=True)

    def requests_among(rows: list[Cells], line: int) -> Iterator[tuple[int, Cells]]:
        for row in rows:
            line += 1 + "".join(row).count("\n")
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells == header or _is_comment(cells):
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise source.error(
                    line,
                    f"the header has {len(header)} cells, but this row has {len(cells)}: "
                    f"{delimiter.join(cells)[:80]!r}. Mend or remove the row.",
                )
            yield line, cells

    last_line = header_line
    try:
        while rows := list(islice(reader, BATCH_ROWS)):
            numbers: Sequence[int] = range(last_line + 1, header_line + reader.line_num + 1)
            if len(numbers) != len(rows) or not _are_regular(rows, header):
                kept = dict(requests_among(rows, last_line))
                numbers = [*kept]
                rows = [*kept.values()]
            last_line = header_line + reader.line_num
            if rows:
                yield Batch(layout, numbers, *([row[place] for row in rows] for place in places))
    except csv.Error as error:
        raise source.error(header_line + reader.line_num, f"{error}. Check the quotes.") from None


def _is_comment(cells: Cells) -> bool:
    is_broken_row = _SPREADSHEET_ERROR.fullmatch(cells[0]) and any(cells[1:])
    return cells[0].startswith("#") and not is_broken_row


def _are_regular(rows: list[Cells], header: Cells) -> bool:
    """A quick check that none is blank, ragged, a comment or the header again."""
    if {*map(len, rows)} != {len(header)}:
        return False
    firsts = {row[0].strip() for row in rows}
    return firsts.isdisjoint(("", header[0])) and "#" not in "".join(firsts)


def _find_header(source: Source, lines: list[str]) -> tuple[str, int, Cells]:
    """The line that names the most known columns. What stands above it is a title."""
    found = None
    most = 0
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            row = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            known = len({ROLES.get(plain_name(cell)) for cell in row} - {None})
            if known > most:
                found = delimiter, number, [cell.strip() for cell in row]
                most = known
    if found:
        return found
    if lines[0].startswith("version https://git-lfs"):
        raise source.error(1, "this is only Git LFS's pointer to the trace. Run `git lfs pull`.")
    raise source.error(
        1,
        "this is no trace. A trace is CSV under the header "
        "TIMESTAMP,ContextTokens,GeneratedTokens, or JSON lines with the keys timestamp, "
        "input_length and output_length.",
    )
