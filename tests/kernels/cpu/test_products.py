"""Products with packed weights: the C back end against the reference."""

import pytest
import torch

from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Activation, Add, Buffer, Embed, KeepSampled, Norm, Project
from kvplane.kernels.reference.arithmetic import activate
from kvplane.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NO_CACHE = torch.empty(0, 2, 1, 1, 1024, 2)
TOKENS = 400


def layout_of(token_ids, sampled=()) -> Layout:
    return Layout.of(token_ids, [0], [len(token_ids)], [[0]], sampled, block_size=1024)


def program(kernels, dtype, inputs, outputs, *, fused=False, gated=False):
    """A product of embedded rows. The reference gets the same rounded weights, in float32."""
    generator = torch.Generator().manual_seed(0)

    def weights(*shape, scale=1.0):
        rounded = (torch.randn(shape, generator=generator) * scale).to(dtype)
        return rounded.float() if kernels is REFERENCE else rounded

    x, out, rows = Buffer(inputs), Buffer(outputs), 2 * outputs if gated else outputs
    bias = weights(rows) if fused else None
    matrix = kernels.pack(weights(rows, inputs, scale=inputs**-0.5), bias, gated=gated)
    norm = Norm(weights(inputs).float(), epsilon=0.1) if fused else None
    return kernels.prepare(
        [
            Embed(kernels.pack(weights(TOKENS, inputs)), x),
            Embed(kernels.pack(weights(TOKENS, outputs)), out),
            Project(x, matrix, out, norm, accumulate=fused),
        ]
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 192), (37, 1111), (1, 1)])
@pytest.mark.parametrize(("fused", "gated"), [(False, False), (True, False), (True, True)])
def test_products_match_for_every_tile_shape(kernels, dtype, inputs, outputs, fused, gated):
    ours, reference = (
        program(back_end, dtype, inputs, outputs, fused=fused, gated=gated)
        for back_end in (kernels, REFERENCE)
    )
    # Only a norm makes inputs that pairs have to round.
    tolerance = 0.04 if kernels.pairs and dtype == torch.bfloat16 and fused else 3e-5
    for rows in (*range(1, 15), 201, 16):
        layout = layout_of(range(TOKENS - rows, TOKENS))
        expected = reference(layout, NO_CACHE)
        torch.testing.assert_close(ours(layout, NO_CACHE), expected, atol=tolerance, rtol=tolerance)


def test_a_row_gives_the_same_bits_in_any_batch(kernels):
    ours = program(kernels, torch.bfloat16, 200, 700, fused=True, gated=True)
    alone = ours(layout_of([7]), NO_CACHE).clone()
    for rows in (2, 5, 16, 150):
        assert torch.equal(ours(layout_of([*range(rows - 1), 7]), NO_CACHE)[-1:], alone)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_widens_exactly(kernels, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    ours = kernels.prepare([Embed(kernels.pack(table), Buffer(256))])
    widened = ours(layout_of(range(256)), NO_CACHE)
    torch.testing.assert_close(widened, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.GELU, Activation.CLAMPED])
def test_the_gate_holds_at_extreme_inputs(kernels, activation):
    gates = torch.tensor([-1e30, -200.0, -88.0, -20.0, -1.0, 0.0, 1e-20, 3.0, 90.0, 1e30])
    x, out = Buffer(2), Buffer(1)
    table = kernels.pack(torch.stack((gates, torch.ones_like(gates)), dim=1))
    gate = Project(x, kernels.pack(torch.eye(2), gated=True), out, activation=activation)
    gated = kernels.prepare([Embed(table, x), gate])(layout_of(range(len(gates))), NO_CACHE)[:, 0]
    up = 2 if activation == Activation.CLAMPED else 1
    expected = activate(gates.double(), activation) * up
    torch.testing.assert_close(gated, expected.float(), atol=1e-20, rtol=1e-5)


@pytest.mark.parametrize("width", [1, 37, 640])
def test_a_row_is_added_with_or_without_a_norm(kernels, width):
    branch, hidden, weight = torch.randn(3, 9, width, generator=torch.Generator().manual_seed(0))
    x, out = Buffer(width), Buffer(width)
    embeds = Embed(kernels.pack(branch), x), Embed(kernels.pack(hidden), out)
    ours = kernels.prepare([*embeds, Add(x, out, Norm(weight[0], 0.1))])
    expected = hidden + torch.nn.functional.rms_norm(branch, [width], weight[0], eps=0.1)
    torch.testing.assert_close(ours(layout_of(range(9)), NO_CACHE), expected)
    ours = kernels.prepare([*embeds, Add(x, out)])
    assert torch.equal(ours(layout_of(range(9)), NO_CACHE), hidden + branch)


def test_only_sampled_rows_are_kept(kernels):
    table, x = torch.arange(60.0).view(20, 3), Buffer(3)
    ours = kernels.prepare(
        [Embed(kernels.pack(table), x), KeepSampled(x, Buffer(3, sampled_only=True))]
    )
    assert torch.equal(ours(layout_of([9, 8, 7, 6], sampled=[1, 3]), NO_CACHE), table[[8, 6]])
    assert ours(layout_of([9, 8]), NO_CACHE).shape == (0, 3)


def test_a_token_outside_the_table_embeds_as_zeros(kernels):
    table = torch.arange(1.0, 16.0).view(5, 3)
    expected = torch.cat((table[[0, 4]] * 2, torch.zeros(5, 3)))
    layout = layout_of([10, 14, 9, 15, 10_000, 0, 2**31 - 1])
    for back_end in (kernels, REFERENCE):
        ours = back_end.prepare([Embed(back_end.pack(table), Buffer(3), scale=2, first_id=10)])
        assert torch.equal(ours(layout, NO_CACHE), expected)


def test_a_negative_id_embeds_the_token_that_was_drawn(kernels):
    table = torch.arange(1.0, 16.0).view(5, 3)
    expected = torch.cat((table[[0, 1, 4]], torch.zeros(1, 3)))
    for back_end in (kernels, REFERENCE):
        ours = back_end.prepare([Embed(back_end.pack(table), Buffer(3))])
        embedded = ours(layout_of([-3, 1, -1, -2]), NO_CACHE, torch.tensor([4, -1, 0]))
        assert torch.equal(embedded, expected)
