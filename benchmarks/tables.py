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


def write_section(name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and the next `<!-- end -->`."""
    place = re.compile(f"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, found = place.subn(lambda match: f"{match[1]}{text}\n{match[2]}", PAGE.read_text())
    if found != 1:
        raise SystemExit(f"{PAGE} must have one <!-- {name} --> section.")
    PAGE.write_text(page)
