"""Products, norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.operations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation, Matrix, Norm
from kvplane.kernels.weights import Quantised, as_tensor, row_slices


def multiply(x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
    """The activation is that of a gated matrix."""
    y = _linear(x.to(matrix.data.dtype), matrix).float()
    if not matrix.gated:
        return y
    gate, up = y.chunk(2, dim=-1)
    if activation == Activation.CLAMPED:
        up = up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1
    return activate(gate, activation) * up


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def activate(x: Tensor, activation: Activation) -> Tensor:
    match activation:
        case Activation.SILU:
            return functional.silu(x)
        case Activation.GELU:
            return functional.gelu(x, approximate="tanh")
        case Activation.SIGMOID:
            return x.sigmoid()
        case Activation.CLAMPED:
            x = x.clamp(max=CLAMPED_LIMIT)
            return x * (CLAMPED_SLOPE * x).sigmoid()


def _linear(x: Tensor, matrix: Matrix) -> Tensor:
    weight = matrix.data
    if not isinstance(weight, Quantised):
        return functional.linear(x, weight, matrix.bias)
    slices = row_slices(*weight.shape, device=x.device)
    y = torch.cat([functional.linear(x, as_tensor(weight[rows])) for rows in slices], dim=-1)
    return y if matrix.bias is None else y + matrix.bias
