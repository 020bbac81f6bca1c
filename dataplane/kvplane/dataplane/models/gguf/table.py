"""The table, in a GGUF model's folder, of where each weight is stored and how."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvplane.kernels import formats

TABLE_FILE = "gguf.json"

FORMATS = {
    "Q8_0": formats.Q8_0,
    "Q4_0": formats.Q4_0,
    "Q4_K": formats.Q4_K,
    "Q5_K": formats.Q5_K,
    "Q6_K": formats.Q6_K,
    "MXFP4": formats.MXFP4,
}
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Entry(msgspec.Struct, frozen=True):
    path: str
    name: str  # in the file
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    type: str  # a key of FORMATS or FLOATS
    interleaved_head: int = 0  # the size of a head, if the rows of its two halves alternate
    added: float = 0.0  # what the file's writer added to each value

    def of_expert(self, index: int) -> "Entry":
        """Of a tensor that stacks a layer's experts."""
        size = self.nbytes // self.shape[0]
        return msgspec.structs.replace(
            self, offset=self.offset + index * size, nbytes=size, shape=self.shape[1:]
        )


def formats_of(quantization_config: Mapping[str, Any]) -> dict[str, formats.Format]:
    return {name: FORMATS[kind] for name, kind in quantization_config.get("types", {}).items()}


def is_gguf(folder: Path) -> bool:
    return (folder / TABLE_FILE).is_file()


def write_table(folder: Path, entries: Mapping[str, Entry]) -> None:
    (folder / TABLE_FILE).write_bytes(msgspec.json.encode(entries))


def read_table(folder: Path) -> dict[str, Entry]:
    """By the names that transformers gives the tensors."""
    return msgspec.json.decode((folder / TABLE_FILE).read_bytes(), type=dict[str, Entry])
