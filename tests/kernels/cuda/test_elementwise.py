"""Gates, scales, norms of stretches and buffers of any width, against the reference in float32."""

from dataclasses import replace

import pytest
import torch

from kvplane.kernels.operations import (
    Activation,
    Add,
    AllReduce,
    Buffer,
    Gate,
    KeepSampled,
    MeanSquare,
    Normalise,
    Scale,
)
from support.cuda.mixtures import VOCABULARY, on_cuda, on_reference
from support.cuda.steps import row_error
from support.formats import FORMATS

TOLERANCE = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3}

pytestmark = pytest.mark.usefixtures("_formats_built_together")


def check(device, change, width, wide=False, dtype=torch.float16, spread=1.0):
    """`change(parts, x, out)` lists operations on `out`, which is a product of the embeddings."""

    def operations(parts):
        embed = parts.embed(spread * parts.noise(VOCABULARY, 16))
        product = parts.project(embed.out, width)
        listed = [embed, product, *change(parts, embed.out, product.out)]
        if wide:
            return listed  # A result is float32.
        return [*listed, parts.project(product.out, 40)]

    ours = on_cuda(device, operations, dtype, graphs=False)
    reference = on_reference(device, operations, dtype)
    assert row_error(ours(range(3)), reference(range(3))) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("activation", "gate_width", "wide"),
    [(Activation.SIGMOID, 1, True), (Activation.SILU, 1027, False), (Activation.GELU, 1027, True)],
)
def test_a_gate_multiplies_its_own_column_or_all(device, activation, gate_width, wide):
    def change(parts, x, out):
        gate = parts.project(x, gate_width)
        return [gate, Gate(gate.out, out, activation)]

    check(device, change, 1027, wide)


@pytest.mark.parametrize(
    ("cap", "wide", "dtype"), [(0, False, torch.bfloat16), (1.5, True, torch.float16)], ids=str
)
def test_a_scale_and_a_cap(device, cap, wide, dtype):
    check(device, lambda parts, x, out: [Scale(out, 3, cap)], 1027, wide, dtype)


@pytest.mark.parametrize(("size", "wide"), [(5, False), (300, True), (4099, False)])
def test_each_stretch_is_normalised_by_itself(device, size, wide):
    def change(parts, x, out):
        return [Normalise(out, parts.norm(out.width), size)]

    check(device, change, 3 * size, wide, spread=3)


def test_workers_sum_a_mean_square_that_float16_could_not_hold(device):
    def change(parts, x, out):
        mean_square = Buffer(1)
        return [
            MeanSquare(out, mean_square, size=2 * out.width),
            AllReduce(mean_square, lambda tensor: tensor.mul_(3)),
            Normalise(out, parts.norm(out.width), out.width, mean_square),
        ]

    check(device, change, 601, spread=2000)


def test_embeddings_are_scaled_normalised_and_added_to_another_buffer(device):
    def change(parts, x, out):
        second = parts.embed(parts.noise(VOCABULARY, out.width))
        return [
            second,
            Scale(second.out, 2),
            Add(second.out, out, parts.norm(out.width)),
            Gate(second.out, out, Activation.GELU),
            Add(second.out, out),
            Normalise(out, parts.norm(out.width), 8),
        ]

    check(device, change, 24)


def test_a_norm_is_made_again_after_its_input_changes(device):
    def change(parts, x, out):
        product = replace(parts.project(x, out.width, norm=parts.norm(x.width)), out=out)
        return [product, Gate(x, x, Activation.SIGMOID), product]

    check(device, change, 7)


@pytest.mark.parametrize("width", [1, 4, 61])
def test_a_quantised_product_has_any_width(device, width):
    def change(parts, x, out):
        return [replace(parts.project(x, width, FORMATS["AWQ"], bias=True), out=out)]

    check(device, change, width)


def test_the_logits_of_sampled_rows_are_capped(device):
    def operations(parts):
        embed = parts.embed(parts.noise(VOCABULARY, 16))
        last = Buffer(16, sampled_only=True)
        head = parts.project(last, 259)
        return [embed, KeepSampled(embed.out, last), head, Scale(head.out, 2, cap=3)]

    ours = on_cuda(device, operations, graphs=False)
    assert ours(range(5), sampled=[]).shape == (0, 259)
    expected = on_reference(device, operations)(range(5), sampled=[1, 4])
    assert row_error(ours(range(5), sampled=[1, 4]), expected) < TOLERANCE[torch.float16]
