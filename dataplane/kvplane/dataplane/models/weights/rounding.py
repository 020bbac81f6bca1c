"""Quantises weights as they stream in, to the nearest code and with no calibration data."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.dataplane.models.weights.stored import StoredWeight
from kvplane.kernels.formats import Code, Format, Offset
from kvplane.kernels.weights import Quantised, row_slices

_FP8_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_INT4_PEAKS = (-7.0, -7.5, -8.0, -8.5, -9.0)
"""Values to try for a group's largest weight. Beyond -8 it is clipped, for finer steps."""


@dataclass(frozen=True)
class Rounded:
    """A StoredWeight. Scales come from whole groups, so any number of workers get the same."""

    plain: StoredWeight
    format: Format
    device: torch.device  # that does the arithmetic. The result is on the host, like any other.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plain.shape

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Quantised:
        rows, columns = taken
        group = self.format.group or self.shape[1]
        first = columns.start // group * group
        groups = range(self.shape[1])[first : -(-columns.stop // group) * group]
        whole = Quantised.empty(self.format, len(rows), len(groups), dtype)
        for part in row_slices(*whole.shape, device=self.device):
            weights = self.plain.read((rows[part], groups), torch.float32)
            assert isinstance(weights, Tensor)
            whole[part] = rounded(weights.to(self.device), self.format)
        return whole.columns(range(columns.start - first, columns.stop - first))


def rounded(weights: Tensor, format: Format) -> Quantised:
    """Of float32 weights, which are left as they are."""
    assert format.offset is Offset.NONE
    assert not format.subgroup
    rows, inputs = weights.shape
    size = format.group or inputs
    groups = functional.pad(weights, (0, -inputs % size)).view(rows, -1, size)
    if format.code is Code.INT4:
        scales = _best_int4_scales(groups)
    else:
        largest = _FP8_LARGEST if format.code is Code.FP8 else 127
        scales = groups.abs().amax(-1, keepdim=True) / largest
    scales = scales.to(getattr(torch, format.scale_dtype))
    values = groups / _divisor(scales.float())
    if format.code is Code.FP8:
        codes = values.clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        zero = 1 << format.code.bits - 1
        codes = values.round_().clamp_(-zero, zero - 1).add_(zero).to(torch.uint8)
    return Quantised.of(
        format, codes.view(rows, -1)[:, :inputs], weights.dtype, scales=scales[..., 0]
    )


def _best_int4_scales(groups: Tensor) -> Tensor:
    """Codes run from -8 to 7, so a scale's sign puts the largest weight on the longer side.

    Each peak gives some codes, and least squares gives the scale that suits those best.
    """
    lowest = groups.amin(-1, keepdim=True)
    highest = groups.amax(-1, keepdim=True)
    relative = groups / _divisor(torch.where(highest > -lowest, highest, lowest))
    best_scales = torch.zeros_like(lowest)
    best_explained = torch.zeros_like(lowest)  # of the sum of the weights' squares
    for peak in _INT4_PEAKS:
        values = (relative * peak).round_().clamp_(-8, 7)
        overlap = (values * groups).sum(-1, keepdim=True)
        scales = overlap / _divisor(values.square_().sum(-1, keepdim=True))
        explained = scales * overlap
        best_scales = torch.where(explained > best_explained, scales, best_scales)
        best_explained = torch.maximum(explained, best_explained)
    return best_scales


def _divisor(scales: Tensor) -> Tensor:
    """A group of zeros has a scale of 0."""
    return scales.where(scales != 0, 1)
