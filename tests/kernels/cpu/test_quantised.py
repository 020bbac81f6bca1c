"""Products with quantised weights, in every format and on every variant of the C back end."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from kvplane.kernels.formats import Q4_0, Q6_K, Q8_0, Code, Format, Offset
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Buffer, Embed, Norm, Project
from kvplane.kernels.weights import Quantised, as_tensor
from support import formats

FORMATS = formats.FORMATS | {
    "5 bits in groups of 48": Format(Code.INT5, 48, "bfloat16", offset=Offset.ZERO_POINT),
    "8 bits with minimums": Format(Code.INT8, 96, subgroup=48, offset=Offset.MINIMUM),
    "FP8 in groups of 16": Format(Code.FP8, 16),
}
NO_CACHE = torch.empty(0, 2, 1, 1, 1024, 2)
STRIP = 32
TOKENS = 71

ROUNDING_TOLERANCE = 0.015
"""Of a row's norm, against the exact product. Normal inputs in int8 err by 0.005 on average."""


random_weight = functools.cache(formats.random_weight)  # Every variant gets the same.


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def run(kernels, operations, rows):
    layout = Layout.of(range(rows), [0], [rows], [[0]], (), block_size=1024)
    return kernels.prepare(operations)(layout, NO_CACHE)


def multiply(kernels, x, matrix, norm=None, residual=None):
    x_buffer, out = Buffer(x.shape[1]), Buffer(matrix.outputs)
    operations = [Embed(kernels.pack(x), x_buffer)]
    if residual is not None:
        operations.append(Embed(kernels.pack(residual), out))
    operations.append(Project(x_buffer, matrix, out, norm, accumulate=residual is not None))
    return run(kernels, operations, len(x))


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@functools.cache
def far_from_ties(inputs):
    """Inputs whose rounding no last bit can change, and the same as they are rounded."""
    generator = seeded()
    shape = (TOKENS, -(-inputs // STRIP), STRIP)
    steps = torch.randint(-126, 127, shape, generator=generator).float()
    noise = 0.8 * torch.rand(shape, generator=generator) - 0.4
    steps[..., 0], noise[..., 0] = -127, 0
    scales = torch.rand(*shape[:2], 1, generator=generator) / 50
    return [(x * scales).flatten(1)[:, :inputs] for x in (steps + noise, steps)]


def test_products_match_an_oracle_that_rounds_alike(kernels):
    for name, format in FORMATS.items():
        for inputs, outputs in ((576, 64), (301, 75), (1, 1)):
            x, rounded = far_from_ties(inputs)
            weight = random_weight(format, outputs, inputs, seed=1)
            expected = (x if format.code is Code.FP8 else rounded) @ weight.dequantised().T
            matrix = kernels.pack(weight)
            for rows in (1, 6, TOKENS):
                actual = multiply(kernels, x[:rows], matrix)
                torch.testing.assert_close(actual, expected[:rows], atol=3e-5, rtol=0, msg=name)


def test_the_norm_bias_gate_and_residual_are_fused(kernels):
    inputs, outputs = 301, 21
    gain = 0.5 + torch.rand(inputs, generator=seeded())
    bias = torch.randn(2 * outputs, generator=seeded(1))
    residual = torch.randn(TOKENS, outputs, generator=seeded(2))
    gained, rounded = far_from_ties(inputs)
    x = gained / gain
    inverse_rms = (x.square().mean(dim=1, keepdim=True) + 0.1).rsqrt()
    for name, format in FORMATS.items():
        weight = random_weight(format, 2 * outputs, inputs)
        normalised = (gained if format.code is Code.FP8 else rounded) * inverse_rms
        gate, up = functional.linear(normalised, weight.dequantised(), bias).chunk(2, dim=1)
        matrix = kernels.pack(weight, bias, gated=True)
        actual = multiply(kernels, x, matrix, Norm(gain, 0.1), residual)
        assert errors(actual, residual + functional.silu(gate) * up).max() < 2e-5, name


def misplaced(weight):
    """Each plane in turn with its columns moved on by one, or its rows if it has one column."""
    for name, plane in weight.planes.items():
        moved = plane.view(torch.uint8).unflatten(1, (plane.shape[1], -1))
        moved = moved.roll(1, dims=int(plane.shape[1] > 1)).flatten(1).view(plane.dtype)
        yield name, replace(weight, planes={**weight.planes, name: moved})


def test_rounding_stays_within_a_tolerance_that_a_layout_fault_exceeds(kernels):
    x = torch.randn(9, 512, generator=seeded())
    for name, format in FORMATS.items():
        weight = random_weight(format, 64, 512, torch.bfloat16)
        exact = x @ weight.dequantised().T
        error = errors(multiply(kernels, x, kernels.pack(weight)), exact).max()
        assert error < ROUNDING_TOLERANCE, name
        for plane, faulty in misplaced(weight):
            error = errors(multiply(kernels, x, kernels.pack(faulty)), exact).max()
            assert error > 5 * ROUNDING_TOLERANCE, (name, plane)


@pytest.mark.parametrize("code", [code for code in Code if code.is_integer], ids=str)
def test_the_largest_codes_and_inputs_do_not_saturate(kernels, code):
    codes = torch.tensor([[0], [2**code.bits - 1]], dtype=torch.uint8).repeat(1, 64)
    weight = Quantised.of(Format(code), codes, torch.float32, scales=torch.ones(2, 1))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    actual = multiply(kernels, x, kernels.pack(weight))
    torch.testing.assert_close(actual, x @ weight.dequantised().T)


def test_a_row_gives_the_same_bits_in_any_batch(kernels):
    x = torch.randn(150, 200, generator=seeded())
    norm = Norm(torch.rand(200, generator=seeded()), 0.1)
    for name, format in FORMATS.items():
        matrix = kernels.pack(random_weight(format, 40, 200, torch.bfloat16), gated=True)
        alone = multiply(kernels, x[-1:], matrix, norm)
        for rows in (2, 4, 7, 150):
            assert torch.equal(multiply(kernels, x[-rows:], matrix, norm)[-1:], alone), name


def test_only_rows_with_nan_or_infinity_come_out_non_finite(kernels):
    x = torch.randn(6, 70, generator=seeded())
    x[0, 3], x[1, 69], x[2, 40] = torch.nan, torch.inf, -torch.inf
    x[3] = 0
    x[4] *= 1e-39
    for name, format in FORMATS.items():
        actual = multiply(kernels, x, kernels.pack(random_weight(format, 9, 70)))
        assert not actual[:3].isfinite().any(), name
        assert actual[3:].isfinite().all(), name
        assert not actual[3].any(), name


def test_embeddings_are_the_dequantised_rows(kernels):
    for name, format in FORMATS.items():
        table = random_weight(format, 45, 301)
        embed = Embed(kernels.pack(table), Buffer(301), scale=3, first_id=2)
        expected = functional.pad(3 * table.dequantised(), (0, 0, 2, 30))
        actual = run(kernels, [embed], len(expected))
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0, msg=name)


def test_matrices_of_unlike_formats_fill_one_buffer(kernels):
    x = far_from_ties(96)[1]
    weights = [random_weight(*part, 96) for part in ((Q4_0, 5), (None, 37), (Q6_K, 21), (Q8_0, 1))]
    x_buffer, out = Buffer(96), Buffer(64)
    operations = [Embed(kernels.pack(x), x_buffer)]
    for weight, column in zip(weights, (0, 5, 42, 63), strict=True):
        operations.append(Project(x_buffer, kernels.pack(weight), out, first_column=column))
    expected = x @ torch.cat([as_tensor(weight) for weight in weights]).T
    torch.testing.assert_close(run(kernels, operations, TOKENS), expected)


def test_packed_weights_take_no_more_room_than_their_planes(kernels):
    for name, format in FORMATS.items():
        weight = random_weight(format, 64, 768)
        assert kernels.pack(weight).data.nbytes == weight.nbytes, name
