"""The weights of a GGUF file. They are read some rows at a time, and the file is never mapped."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvplane.common.errors import UserError
from kvplane.dataplane.models.gguf.blocks import TO_PLANES, Bytes
from kvplane.dataplane.models.gguf.table import FLOATS, FORMATS, Entry, read_table
from kvplane.dataplane.models.weights.stored import Checkpoint
from kvplane.kernels.formats import Format
from kvplane.kernels.weights import Quantised, Weight, row_slices


def gguf_weights(folder: Path) -> Checkpoint:
    return {
        name: _Blocks(entry) if entry.type in FORMATS else _Floats(entry)
        for name, entry in read_table(folder).items()
    }


@dataclass(frozen=True)
class _Stored:
    entry: Entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def _slices(self, rows: range) -> list[slice]:
        """Of whole heads, where their rows must be put in order."""
        width = self.shape[1] if len(self.shape) > 1 else 1
        return list(row_slices(len(rows), width, self.entry.interleaved_head or 1))

    def _bytes(self, rows: range) -> Bytes:
        """[rows, the bytes of a row], with the rows in the order that transformers has them."""
        entry = self.entry
        data = np.empty((len(rows), entry.nbytes // entry.shape[0]), np.uint8)
        try:
            with Path(entry.path).open("rb") as file:
                file.seek(entry.offset + rows.start * data.shape[1])
                whole = file.readinto(data.data) == data.nbytes
        except OSError as error:
            raise UserError(f"Cannot read {entry.path}: {error}. Check the file.") from error
        if not whole:
            raise UserError(f"{entry.path} has shrunk since it was checked. Start again.")
        if not (head := entry.interleaved_head):
            return data
        assert rows.start % head == rows.stop % head == 0
        return data.reshape(-1, head // 2, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)


class _Floats(_Stored):
    format = None

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Tensor:
        rows, *others = taken
        columns = [slice(axis.start, axis.stop) for axis in others]
        stored_dtype = getattr(torch, FLOATS[self.entry.type])
        tensor = torch.empty([len(axis) for axis in taken], dtype=dtype)
        for part in self._slices(rows):
            values = torch.from_numpy(self._bytes(rows[part])).view(stored_dtype)
            values = values.view(-1, *self.shape[1:])[:, *columns]
            tensor[part] = values.float() - self.entry.added if self.entry.added else values
        return tensor


class _Blocks(_Stored):
    @property
    def format(self) -> Format:
        return FORMATS[self.entry.type]

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Weight:
        rows, columns = taken
        format = self.format.from_column(columns.start)
        weight = Quantised.empty(format, len(rows), len(columns), dtype)
        for part in self._slices(rows):
            whole = self._whole_rows(rows[part], dtype)
            weight[part] = whole.columns(columns) if len(columns) < whole.inputs else whole
        # Q4_0 and Q4_K take the same room, so the header cannot show one labelled as the other.
        if not weight.planes["scales"].sum(dtype=torch.float32).isfinite():
            raise UserError(
                f"{self.entry.path} is damaged: {self.entry.name} has scales that are no numbers, "
                f"so it is not in {self.entry.type}. Download or copy it again."
            )
        return weight

    def _whole_rows(self, rows: range, dtype: torch.dtype) -> Quantised:
        inputs = self.shape[1]
        blocks = self._bytes(rows).reshape(len(rows), inputs // self.format.group, -1)
        planes = {}
        for name, data in TO_PLANES[self.entry.type](blocks).items():
            plane = torch.from_numpy(data).view(len(rows), -1)
            planes[name] = plane.view(getattr(torch, self.format.planes[name].dtype))
        return Quantised(self.format, planes, inputs, dtype)
