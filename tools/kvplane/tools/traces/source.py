"""A trace's file: its text a block at a time, and what the user says of it."""

import codecs
import io
import re
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Never

from tqdm import tqdm

from kvplane.common.errors import UserError

BLOCK_CHARACTERS = 1 << 17

_UNDECODED = re.compile(r"[\udc80-\udcff]")
_MARKDOWN_FENCE = re.compile(r"^```.*", re.MULTILINE)


@dataclass(frozen=True)
class Hints:
    """The flags for what a file may leave open."""

    time_unit: str | None = None
    hash_block_size: int | None = None
    decimal_mark: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class Source:
    path: Path
    hints: Hints

    def blocks(self) -> Generator[str]:
        """Whole lines, unless one is longer than a block. The file may be a pipe."""
        line = 1
        try:
            with self.path.open("rb") as raw, _as_text(raw) as file, self._progress() as progress:
                while block := file.read(BLOCK_CHARACTERS) + file.readline(BLOCK_CHARACTERS):
                    if not block.isascii() and (bad := _UNDECODED.search(block)):
                        line += block.count("\n", 0, bad.start())
                        raise self.error(line, "this is not UTF-8. Save it as UTF-8.")
                    block = block.replace("\ufeff", "")  # each of two joined files may have one
                    yield _MARKDOWN_FENCE.sub("", block) if "```" in block else block
                    line += block.count("\n")
                    progress.update(len(block))
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise UserError(f"{self.path} is damaged UTF-16. Save it as UTF-8.") from None

    def error(self, line: int, text: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {text}")

    def note(self, text: str) -> None:
        """Tell of what the trace has that the run will not, or the reverse."""
        print(f"kvplane: {self.path}: {text}", file=sys.stderr)

    def _progress(self) -> "tqdm[Never]":
        size = self.path.stat().st_size or None
        return tqdm(
            desc="Reading", total=size, unit="B", unit_scale=True, leave=False, disable=None
        )


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    wide = raw.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="surrogateescape")
