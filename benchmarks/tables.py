"""Figures as Markdown, and their places in the docs."""

import re
from pathlib import Path
from statistics import median

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"


def spread(values: list[float], digits: int = 0) -> str:
    middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({least}-{most})"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def merged(old: str, new: str) -> str:
    """The new text, and in its tables the old rows whose first cell no new row has.

    All else must be as before, or the old rows are of another machine or version, and are dropped.
    """
    befores = [paragraph.splitlines() for paragraph in old.split("\n\n")]
    afters = [paragraph.splitlines() for paragraph in new.split("\n\n")]
    if list(map(_without_rows, befores)) != list(map(_without_rows, afters)):
        return new
    paragraphs = []
    for before, after in zip(befores, afters, strict=True):
        rows = {row.split("|")[1]: row for row in _rows(before) + _rows(after)}
        paragraphs.append("\n".join([*_without_rows(after), *rows.values()]))
    return "\n\n".join(paragraphs)


def _rows(lines: list[str]) -> list[str]:
    return [line for line in lines[2:] if line.startswith("|")]


def _without_rows(lines: list[str]) -> list[str]:
    return [line for line in lines if line not in _rows(lines)]


def write_section(name: str, text: str, *, keep_rows: bool = False, page: Path = PAGE) -> None:
    """Replace what stands between `<!-- name -->` and the next `<!-- end -->`."""

    def rewritten(match: re.Match) -> str:
        return f"{match[1]}{merged(match[2], text) if keep_rows else text}\n{match[3]}"

    place = re.compile(f"(<!-- {re.escape(name)} -->\n)(.*?)(<!-- end -->)", re.DOTALL)
    new, found = place.subn(rewritten, page.read_text())
    if found != 1:
        raise SystemExit(f"{page} must have one <!-- {name} --> section.")
    page.write_text(new)
