"""Random weights of any format, for checks and for timing a model without its checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor

from kvplane.kernels.formats import Code, Format
from kvplane.kernels.weights import Quantised, Weight

_ROWS_MEASURED = 8


def random_matrix(
    shape: tuple[int, ...], format: Format | None, dtype: torch.dtype, generator: torch.Generator
) -> Weight:
    """Its weights' mean square is about 1 / inputs, so a product keeps the size of its input."""
    outputs, inputs = shape
    if format is None:
        spread = (3 / inputs) ** 0.5
        plain = torch.empty(shape, dtype=dtype, device=generator.device)
        return plain.uniform_(-spread, spread, generator=generator)
    planes = {
        name: _random_plane(name, format, (outputs, plane.columns(inputs)), generator)
        for name, plane in format.planes.items()
    }
    unscaled = Quantised(format, planes, inputs, dtype)
    # A GPU would first round a tensor to the scales' dtype, and the size may overflow float16.
    size = (unscaled[:_ROWS_MEASURED].dequantised().square().mean() * inputs).sqrt().item()
    scaled = {name: planes[name] / size for name in planes.keys() & {"scales", "minimums"}}
    return replace(unscaled, planes=planes | scaled)


def _random_plane(
    name: str, format: Format, shape: tuple[int, int], generator: torch.Generator
) -> Tensor:
    dtype: torch.dtype = getattr(torch, format.planes[name].dtype)

    def integers(low: int, high: int) -> Tensor:
        plane = torch.empty(shape, dtype=dtype, device=generator.device)
        return plane.random_(low, high, generator=generator)

    def around(middle: float) -> Tensor:
        uniform = torch.rand(shape, device=generator.device, generator=generator)
        return (middle * (0.5 + uniform)).to(dtype)

    half_range = 1 << format.code.bits - 1
    match name:
        case "codes" if format.code is Code.FP8:
            codes = integers(0, 256)
            return codes.where(codes & 127 != 127, 0)  # or it would be NaN
        case "codes" | "high_bits":
            return integers(0, 256)
        case "zero_points":
            return integers(half_range // 2, half_range * 3 // 2)
        case "subscales" if format.code.is_integer:
            return integers(0, 64) if "minimums" in format.planes else integers(-128, 128)
        case "subminimums":
            return integers(0, 64)
        case "minimums":
            return around(half_range)
        case _:
            return around(1)
