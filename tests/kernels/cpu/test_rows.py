"""Operations that take each row by itself: the C back end against the reference."""

import pytest
import torch

from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import (
    Activation,
    Buffer,
    Embed,
    Gate,
    KeepSampled,
    MeanSquare,
    Norm,
    Normalise,
    Scale,
)
from kvplane.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
WIDTH = 75
SPREADS = torch.tensor([0, 1e-3, 1, 10, 1e4])[:, None]
"""Of each row."""


def check(kernels, operations, *inputs):
    torch.manual_seed(0)
    tables = [torch.randn(len(SPREADS), buffer.width) * SPREADS for buffer in inputs]
    layout = Layout.of(range(len(SPREADS)), [0], [len(SPREADS)], [[0]], [4, 2], 16)

    def run(back_end):
        embeds = map(Embed, map(back_end.pack, tables), inputs)
        return back_end.prepare([*embeds, *operations])(layout, torch.zeros(1, 2, 1, 1, 16, 1))

    torch.testing.assert_close(run(kernels), run(REFERENCE), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("width", [1, WIDTH])
@pytest.mark.parametrize("activation", [Activation.SILU, Activation.GELU, Activation.SIGMOID])
def test_gate(kernels, activation, width):
    gate = Buffer(width)
    out = Buffer(WIDTH)
    check(kernels, [Gate(gate, out, activation)], gate, out)


@pytest.mark.parametrize("cap", [0.0, 30.0])
def test_scale_of_the_sampled_rows(kernels, cap):
    x = Buffer(WIDTH)
    out = Buffer(WIDTH, sampled_only=True)
    check(kernels, [KeepSampled(x, out), Scale(out, 1.7, cap)], x)


@pytest.mark.parametrize("size", [3, 25, WIDTH])
def test_normalise_each_stretch(kernels, size):
    out = Buffer(WIDTH)
    check(kernels, [Normalise(out, Norm(torch.linspace(-2, 2, WIDTH), 0.01), size)], out)


def test_normalise_by_the_mean_square_of_a_wider_row(kernels):
    out = Buffer(WIDTH)
    mean = Buffer(1)
    norm = Norm(torch.linspace(-2, 2, WIDTH), 0.01)
    check(kernels, [MeanSquare(out, mean, 2 * WIDTH), Normalise(out, norm, WIDTH, mean)], out)
