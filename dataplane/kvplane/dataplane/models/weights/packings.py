"""How the tensors of a quantised module in safetensors files map onto a format's planes.

Making a reader checks the tensors' names, dtypes and shapes against the config. No value is
changed on the way, so the weights are exactly those that the checkpoint's author dequantises.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.common.errors import UserError
from kvplane.dataplane.models.quantisation.scheme import Packing, Scheme
from kvplane.dataplane.models.weights.files import Stored
from kvplane.kernels.formats import Code, Offset
from kvplane.kernels.weights import Quantised

Parts = dict[str, Stored]
"""A module's tensors, by the last part of their names."""

FLOATS = ("F64", "F32", "BF16", "F16")

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_POWERS_OF_TWO = ("U8", "F8_E8M0")  # each is an exponent plus 127
_SCALE_DTYPES = {"F16": "float16", "BF16": "bfloat16"}
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word has each of its eight rows


def mapped(tensor: Stored) -> Tensor:
    """The file is mapped each time, so that pages already copied do not stay mapped."""
    if tensor.dtype not in _DTYPES:
        raise UserError(
            f"{tensor.key} is stored as {tensor.dtype}, which is not supported. "
            "Choose another checkpoint."
        )
    dtype = _DTYPES[tensor.dtype]
    end = tensor.start + tensor.nbytes
    try:
        file = torch.from_file(str(tensor.path), shared=False, size=end, dtype=torch.uint8)
    except RuntimeError as error:
        raise UserError(f"Cannot read {tensor.path}: {error}. Check the file.") from error
    data = file[tensor.start :]
    items = (data.clone() if tensor.start % dtype.itemsize else data).view(dtype)
    return items.view(tensor.shape[::-1]).T if tensor.transposed else items.view(tensor.shape)


def as_slice(axis: range) -> slice:
    return slice(axis.start, axis.stop, axis.step)


class PackedWeight(ABC):
    """A StoredWeight."""

    def __init__(self, module: str, shape: tuple[int, ...], scheme: Scheme, tensors: Parts) -> None:
        self.shape = shape
        self.format = scheme.format
        self.used: set[str] = set()
        self._module = module
        self._scheme = scheme
        self._tensors = tensors
        self._outputs, self._inputs = shape
        self._bits = scheme.format.code.bits
        self._groups = scheme.format.planes["scales"].columns(self._inputs)
        self._find_tensors()

    def like_it(self, module: str, tensors: Parts) -> Self:
        return type(self)(module, self.shape, self._scheme, tensors)

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Quantised:
        rows, columns = taken
        planes = self._planes(as_slice(rows))
        planes["scales"] = planes["scales"].to(getattr(torch, self.format.scale_dtype))
        planes["codes"] = planes["codes"][:, : self.format.planes["codes"].columns(self._inputs)]
        return Quantised(self.format, planes, self._inputs, dtype).columns(columns)

    @abstractmethod
    def _find_tensors(self) -> None: ...

    @abstractmethod
    def _planes(self, rows: slice) -> dict[str, Tensor]: ...

    def _find(
        self, names: tuple[str, ...], dtypes: tuple[str, ...], *shapes: tuple[int, ...]
    ) -> Stored:
        """The tensor of one of those names. Tools differ in which axes of size 1 they keep."""
        name = next((name for name in names if name in self._tensors), None)
        if name is None:
            raise self._mismatch(f"it has no {names[0]}, only {', '.join(sorted(self._tensors))}")
        tensor = self._tensors[name]
        if tensor.dtype not in dtypes:
            raise self._mismatch(
                f"its {name} is stored as {tensor.dtype}, not {' or '.join(dtypes)}"
            )
        if _squeezed(tensor.shape) not in map(_squeezed, shapes):
            raise self._mismatch(f"its {name} has shape {tensor.shape}, not {shapes[0]}")
        self.used.add(name)
        return tensor

    def _keep_dtype_of(self, scales: Stored) -> None:
        if self.format.code.is_integer and self.format.group:
            dtype = _SCALE_DTYPES.get(scales.dtype, "float32")
            self.format = replace(self.format, scale_dtype=dtype)

    def _require_groups_in_order(self, name: str) -> None:
        """The tensor has the group of each input, or -1 if it was never filled in."""
        if name not in self._tensors:
            return
        groups = mapped(self._find((name,), ("I32", "I64"), (self._inputs,))).flatten()
        in_order = torch.arange(self._inputs) // (self.format.group or self._inputs)
        if not ((groups == in_order).all() or (groups == -1).all()):
            raise self._mismatch(
                f"its {name} has groups in activation order, which is not supported"
            )

    def _words(self, count: int) -> int:
        return -(-count * self._bits // 32)

    def _mismatch(self, how: str) -> UserError:
        packing = (
            "" if self._scheme.packing is Packing.BY_ROWS else f"{self._scheme.packing.value}'s "
        )
        return UserError(
            f"By the config, {self._module} is {self._outputs} x {self._inputs} weights in "
            f"{packing}{self.format}, but {how}. "
            "Take the config and the weights from the same model."
        )


class _ByRows(PackedWeight):
    """Every tensor has a row for each output, or for each block of outputs, or one for all."""

    def _find_tensors(self) -> None:
        self._codes = self._find_codes()
        scale_names = ("weight_scale", "weight_scale_inv")  # Both multiply.
        if subgroup := self.format.subgroup:
            shape = self._outputs, -(-self._inputs // subgroup)
            self._subscales = self._find(scale_names, ("F8_E4M3",), shape)
            self._scales = self._find(("weight_global_scale", "weight_scale_2"), FLOATS, (1,))
        else:
            shapes = [(-(-self._outputs // self._scheme.block_rows), self._groups)]
            shapes += [] if self.format.group else [(1, 1)]
            dtypes = {Code.FP4: _POWERS_OF_TWO, Code.FP8: FLOATS + _POWERS_OF_TWO}
            self._scales = self._find(scale_names, dtypes.get(self.format.code, FLOATS), *shapes)
            self._keep_dtype_of(self._scales)
        self._find_zero_points()
        self._require_groups_in_order("weight_g_idx")

    def _find_codes(self) -> Stored:
        outputs, inputs = self.shape
        if self.format.code is Code.FP8:
            return self._find(("weight",), ("F8_E4M3",), self.shape)
        if self.format.code is Code.FP4:
            return self._find(("weight_packed", "weight"), ("U8",), (outputs, inputs // 2))
        if self.format.code is Code.INT8 and "weight" in self._tensors:
            return self._find(("weight",), ("I8",), self.shape)
        return self._find(("weight_packed",), ("I32",), (outputs, self._words(inputs)))

    def _find_zero_points(self) -> None:
        name = "weight_zero_point"
        stored = self._tensors.get(name)
        if self.format.offset is Offset.NONE:
            if stored and mapped(stored).float().any():
                raise self._mismatch(f"it is not symmetric: it has a {name}")
            self.used.add(name)
        elif stored and stored.dtype == "I8":
            self._zeros = self._find((name,), ("I8",), self._scales.shape)
        else:
            self._zeros = self._find((name,), ("I32",), (self._words(self._outputs), self._groups))

    def _planes(self, rows: slice) -> dict[str, Tensor]:
        codes = mapped(self._codes).view(self._outputs, -1)[rows].view(torch.uint8)
        scales = mapped(self._scales)
        if self._scales.dtype in _POWERS_OF_TWO:
            scales = scales.view(torch.uint8).view(torch.float8_e8m0fnu)
        scales = self._for_each(rows, scales.float())
        planes = {
            "codes": codes ^ 128 if self._codes.dtype == "I8" else codes,
            "scales": 1 / scales if self._scales.key.endswith("global_scale") else scales,
        }
        if self.format.subgroup:
            planes["subscales"] = mapped(self._subscales).view(self._outputs, -1)[rows]
        if self.format.offset is Offset.ZERO_POINT:
            zeros = mapped(self._zeros)
            if zeros.dtype == torch.int8:
                unsigned = zeros.view(torch.uint8) + (1 << self._bits - 1)
                planes["zero_points"] = self._for_each(rows, unsigned)
            else:
                planes["zero_points"] = _rows_of(zeros.view(-1, self._groups), self._bits)[rows]
        return planes

    def _for_each(self, rows: slice, shared: Tensor) -> Tensor:
        blocks = shared.view(-1, self._groups)
        block_rows = self._scheme.block_rows if len(blocks) > 1 else self._outputs
        return blocks[torch.arange(rows.start, rows.stop, rows.step) // block_rows]


class _ByColumns(PackedWeight):
    """Every tensor has a column for each output, or for each word of outputs."""

    def _find_scales_and_zeros(self) -> None:
        self._scales = self._find(("scales",), FLOATS, (self._groups, self._outputs))
        self._keep_dtype_of(self._scales)
        symmetric = self.format.offset is Offset.NONE
        if symmetric and "qzeros" not in self._tensors:
            return
        self._zeros = self._find(("qzeros",), ("I32",), (self._groups, self._words(self._outputs)))
        if symmetric:
            first_group = mapped(self._zeros).view(self._groups, -1)[:1].T
            found = set(_rows_of(first_group, self._bits)[: self._outputs].flatten().tolist())
            middle = 1 << self._bits - 1
            if found not in ({middle}, {middle - 1}):  # as either version of GPTQ stores it
                raise self._mismatch("it is not symmetric: its qzeros are not all in the middle")

    def _planes(self, rows: slice) -> dict[str, Tensor]:
        scales = mapped(self._scales).view(self._groups, -1)
        planes = {"codes": self._code_rows(rows), "scales": scales.T[rows]}
        if self.format.offset is Offset.ZERO_POINT:
            words = mapped(self._zeros).view(self._groups, -1).T
            planes["zero_points"] = self._zero_points(words)[rows]
        return planes

    @abstractmethod
    def _code_rows(self, rows: slice) -> Tensor: ...

    @abstractmethod
    def _zero_points(self, words: Tensor) -> Tensor: ...


class _Awq(_ByColumns):
    def _find_tensors(self) -> None:
        self._codes = self._find(("qweight",), ("I32",), (self._inputs, self._words(self._outputs)))
        self._find_scales_and_zeros()

    def _code_rows(self, rows: slice) -> Tensor:
        words = mapped(self._codes).view(self._inputs, -1)[:, rows.start // 8 : -(-rows.stop // 8)]
        squares = torch.unflatten(functional.pad(words, (0, 0, 0, -self._inputs % 8)), 0, (-1, 8))
        _transpose_nibbles(squares)
        transposed = squares.flatten(1).T.contiguous()  # fastest in two axes
        by_nibble = torch.unflatten(transposed, 0, (8, -1))
        by_row = torch.stack([by_nibble[nibble] for nibble in _AWQ_NIBBLES], dim=1)
        codes = by_row.flatten(0, 1).view(torch.uint8)
        return codes[rows.start % 8 :][: rows.stop - rows.start : rows.step]

    def _zero_points(self, words: Tensor) -> Tensor:
        return _rows_of(words, 4, _AWQ_NIBBLES)


class _Gptq(_ByColumns):
    def _find_tensors(self) -> None:
        self._codes = self._find(("qweight",), ("I32",), (self._words(self._inputs), self._outputs))
        self._find_scales_and_zeros()
        self._require_groups_in_order("g_idx")

    def _code_rows(self, rows: slice) -> Tensor:
        words = mapped(self._codes).view(-1, self._outputs).T[rows]
        return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def _zero_points(self, words: Tensor) -> Tensor:
        if self._scheme.packing is Packing.GPTQMODEL:
            words = words + (0x11111111 if self._bits == 4 else 0x01010101)
        zeros = _rows_of(words, self._bits)
        if self._scheme.packing is Packing.GPTQ:
            return (zeros + 1) & (1 << self._bits) - 1
        return zeros


READERS: dict[Packing, type[PackedWeight]] = {
    Packing.BY_ROWS: _ByRows,
    Packing.AWQ: _Awq,
    Packing.GPTQ: _Gptq,
    Packing.GPTQMODEL: _Gptq,
    Packing.GPTQ_V2: _Gptq,
}


def _rows_of(words: Tensor, bits: int, places: tuple[int, ...] = ()) -> Tensor:
    """Each row of int32 words as the rows of uint8 that it holds, by default from the lowest up."""
    shifts = torch.tensor(places or range(32 // bits), dtype=torch.int32) * bits
    rows = (words[:, None] >> shifts[:, None]).to(torch.uint8).flatten(0, 1)
    return rows & (1 << bits) - 1


def _transpose_nibbles(squares: Tensor) -> None:
    """Along the second axis, nibble j of word i changes places with nibble i of word j.

    Swapping halves, quarters and eighths of whole words is several times faster than unpacking.
    """
    for nibbles, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        first, second = torch.unflatten(squares, 1, (-1, 2, nibbles)).unbind(2)
        difference = (first >> 4 * nibbles ^ second) & mask
        second ^= difference
        first ^= difference << 4 * nibbles


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
