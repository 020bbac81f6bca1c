"""A weight is a value that can slice, join and size itself: a plain tensor, or a quantised one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.formats import Code, Format, Offset

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)

WEIGHTS_AT_ONCE = 2**20
"""Bounds the temporaries of work that is done some rows at a time."""

WEIGHTS_AT_ONCE_ON_A_GPU = 2**24
"""With fewer, starting torch's operations would take longer than running them."""


@dataclass(frozen=True, eq=False)
class Quantised:
    """[outputs, inputs] weights. `formats.py` says what the planes hold."""

    format: Format
    planes: Mapping[str, Tensor]
    inputs: int
    dtype: torch.dtype  # the model's, which a back end may round the weights and activations to

    def __post_init__(self) -> None:
        assert self.planes.keys() == self.format.planes.keys()
        for name, plane in self.format.planes.items():
            assert self.planes[name].shape == (len(self), plane.columns(self.inputs)), name
            assert self.planes[name].dtype == getattr(torch, plane.dtype), name

    @classmethod
    def of(cls, format: Format, codes: Tensor, dtype: torch.dtype, **planes: Tensor) -> "Quantised":
        """From a uint8 for each code, and the planes that hold no codes."""
        bits = format.code.bits
        planes["codes"] = codes if bits == 8 else pack_bits(codes & 15, 4)
        if "high_bits" in format.planes:
            planes["high_bits"] = pack_bits(codes >> 4, bits - 4)
        return cls(format, planes, codes.shape[1], dtype)

    @classmethod
    def empty(cls, format: Format, outputs: int, inputs: int, dtype: torch.dtype) -> "Quantised":
        """On the host, to be filled some rows at a time."""
        planes = {
            name: torch.empty(outputs, plane.columns(inputs), dtype=getattr(torch, plane.dtype))
            for name, plane in format.planes.items()
        }
        return cls(format, planes, inputs, dtype)

    def __len__(self) -> int:
        return len(self.planes["codes"])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(*self.shape)

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        return replace(self, planes={name: plane[rows] for name, plane in self.planes.items()})

    def __setitem__(self, rows: slice, source: "Quantised") -> None:
        assert source.format == self.format
        for name, plane in self.planes.items():
            plane[rows].copy_(source.planes[name])

    def columns(self, taken: range) -> "Quantised":
        """Those inputs. The format must allow a cut at the first."""
        format = self.format.from_column(taken.start)
        planes = {}
        for name, new in format.planes.items():
            plane = self.planes[name]
            if new.span:
                if (copies := self.format.planes[name].span // new.span) > 1:
                    plane = plane.repeat_interleave(copies, dim=1)
                plane = plane[:, taken.start // new.span :][:, : new.columns(len(taken))]
            planes[name] = plane.contiguous()
        return Quantised(format, planes, len(taken), self.dtype)

    def copied_to(self, device: torch.device) -> "Quantised":
        copies = {name: p.contiguous().to(device, copy=True) for name, p in self.planes.items()}
        return replace(self, planes=copies)

    def codes(self) -> Tensor:
        """A uint8 for each weight."""
        bits = self.format.code.bits
        if bits == 8:
            return self.planes["codes"]
        codes = unpack_bits(self.planes["codes"], 4)[:, : self.inputs]
        if bits > 4:
            codes |= unpack_bits(self.planes["high_bits"], bits - 4)[:, : self.inputs] << 4
        return codes

    def dequantised(self) -> Tensor:
        """In float32. It takes several times the weight's memory, so see `row_slices`."""
        weights = self._values() * (self._spread("scales") * self._spread("subscales"))
        if self.format.offset is Offset.MINIMUM:
            weights -= self._spread("minimums") * self._spread("subminimums")
        return weights

    def _values(self) -> Tensor:
        codes = self.codes()
        match self.format.code, self.format.offset:
            case Code.FP8, _:
                return codes.view(torch.float8_e4m3fn).float()
            case Code.FP4, _:
                return torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
            case _, Offset.ZERO_POINT:
                return codes.float() - self._spread("zero_points")
            case _, Offset.MINIMUM:
                return codes.float()
            case code, _:
                return codes.float() - (1 << code.bits - 1)

    def _spread(self, name: str) -> Tensor | int:
        """A plane's item for each weight, or 1 if there is no such plane."""
        if name not in self.planes:
            return 1
        span = self.format.planes[name].span
        plane = self.planes[name].float()
        return plane.repeat_interleave(span, dim=1)[:, : self.inputs] if span else plane


Weight = Tensor | Quantised


def format_of(weight: Weight) -> Format | None:
    return weight.format if isinstance(weight, Quantised) else None


def row_slices(
    outputs: int, inputs: int, multiple: int = 1, device: torch.device | None = None
) -> Iterator[slice]:
    """A matrix's rows, a few at a time, for work on that device or the host."""
    most = WEIGHTS_AT_ONCE_ON_A_GPU if device and device.type == "cuda" else WEIGHTS_AT_ONCE
    rows = max(1, most // (inputs * multiple)) * multiple
    return (slice(start, min(outputs, start + rows)) for start in range(0, outputs, rows))


def as_tensor(weight: Weight) -> Tensor:
    """In the weight's dtype."""
    if isinstance(weight, Tensor):
        return weight
    whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.planes["codes"].device)
    for rows in row_slices(*weight.shape, device=whole.device):
        whole[rows] = weight[rows].dequantised()
    return whole


def joined(parts: Sequence[Weight]) -> Weight:
    """One part's rows after another's. Parts of unlike formats are dequantised."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor) or len(set(map(format_of, parts))) > 1:
        return torch.cat([as_tensor(part) for part in parts])
    alike = [part.planes for part in parts if isinstance(part, Quantised)]
    return replace(first, planes={name: torch.cat([p[name] for p in alike]) for name in alike[0]})


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Several uint8 of so many bits in each byte, along the last axis and from the lowest bits."""
    per_byte = 8 // bits
    values = functional.pad(values, (0, -values.shape[-1] % per_byte))
    packed = values[..., ::per_byte].clone(memory_format=torch.contiguous_format)
    for place in range(1, per_byte):
        packed |= values[..., place::per_byte] << place * bits
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    places = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(places, dim=-1).flatten(-2)
