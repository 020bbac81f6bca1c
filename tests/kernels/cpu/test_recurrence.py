"""Recurrent layers: the C back end against the reference, in a pool that starts full of NaN."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Buffer, Embed, Heads, Recur, Recurrence, Rule
from kvplane.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
SMALL = Recurrence(Rule.DELTA, key_heads=2, value_heads=4, key_size=8, value_size=12, taps=4)
PAGE = Heads(1, 2, 8)
LAYERS_OF_CACHE = 2
FIRST_LINE = 5
"""Another layer's lines come before."""

STEPS = [
    ([15, 1, 2, 4], [0, 6, 7, 14, 17]),
    ([1, 1, 9, 5], [1, 3]),
    ([3, 1], []),
]
"""Each row's tokens, and the tokens that leave a checkpoint. Bursts of every length come of it."""


class Case:
    """A layer whose inputs are rows of a table, and a pool with room for so many states."""

    def __init__(self, shape, states=12, page=PAGE, dtype=torch.float32, tokens=64):
        torch.manual_seed(0)
        heads = shape.value_heads
        self.inputs = torch.randn(tokens, shape.inputs)
        self.operation = Recur(
            x=Buffer(shape.inputs),
            shape=shape,
            first_line=FIRST_LINE,
            out=Buffer(heads * shape.value_size),
            filters=torch.randn(shape.taps, shape.channels) / 2,
            filter_bias=torch.randn(shape.channels) / 2,
            rate=-torch.logspace(-2, 0.5, heads),
            step_bias=torch.randn(heads),
            skip=torch.randn(heads) if shape.rule == Rule.MAMBA else None,
        )
        per_page = page.kv * 16 * page.size * dtype.itemsize // (4 * shape.value_size)
        width = math.ceil((FIRST_LINE + shape.lines) / (2 * LAYERS_OF_CACHE * per_page))
        blocks = random.Random(0).sample(range(states * width), states * width)
        self.tables = [blocks[state::states] for state in range(states)]
        self.pool = torch.empty(page.cache_shape(LAYERS_OF_CACHE, len(blocks), 16), dtype=dtype)
        floats(self.pool).fill_(torch.nan)

    def program(self, kernels):
        return kernels.prepare([Embed(kernels.pack(self.inputs), self.operation.x), self.operation])

    def layout(self, tokens, starts, lengths, states, checkpoints=None):
        """States are given by their number."""
        return Layout.of(
            tokens,
            starts,
            lengths,
            block_tables=[[0]] * len(starts),
            sampled=[],
            block_size=4096,
            states=[self.tables[state] for state in states],
            checkpoints={token: self.tables[state] for token, state in (checkpoints or {}).items()},
        )


def floats(pool):
    return pool.flatten(3).view(torch.float32)


def assert_close(actual, expected):
    tolerance = 1e-5 * float(expected.nan_to_num().abs().max())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


def check(kernels, case):
    """The pools must have NaN in the same places too, so nothing else was written."""
    ours = case.program(kernels)
    reference = case.program(REFERENCE)
    expected_pool = case.pool.clone()
    starts = [0] * 4
    spare = iter(range(4, 12))
    for lengths, marked in STEPS:
        rows = range(len(lengths))
        tokens = random.Random(sum(starts)).choices(range(len(case.inputs)), k=sum(lengths))
        checkpoints = {token: next(spare) for token in marked}
        layout = case.layout(tokens, starts[: len(rows)], lengths, rows, checkpoints)
        expected = reference(layout, expected_pool)
        assert expected.isfinite().all()
        assert_close(ours(layout, case.pool), expected)
        assert_close(floats(case.pool), floats(expected_pool))
        starts = [starts[row] + lengths[row] for row in rows]


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
@pytest.mark.parametrize(
    "sizes",
    [(2, 4, 8, 12, 4), (1, 3, 21, 85, 2), (17, 17, 15, 3, 1), (1, 1, 1, 1, 7)],
    ids=["small", "a tile and a tail", "two slabs and no recent tokens", "more taps than tokens"],
)
def test_odd_shapes_in_small_pages(kernels, rule, sizes):
    check(kernels, Case(Recurrence(rule, *sizes)))


@pytest.mark.parametrize(
    "shape",
    [Recurrence(Rule.DELTA, 1, 2, 128, 128, 4), Recurrence(Rule.MAMBA, 1, 5, 128, 64, 4)],
    ids=["Qwen3.5", "Granite 4"],
)
def test_heads_of_real_sizes(kernels, shape):
    check(kernels, Case(shape, page=Heads(1, 2, 128), dtype=torch.bfloat16))


def test_a_page_of_fp8_holds_one_line(kernels):
    check(kernels, Case(SMALL, page=Heads(1, 1, 4), dtype=torch.float8_e4m3fn))


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_steps_so_long_that_all_is_forgotten_or_so_short_that_nothing_is(kernels, rule):
    case = Case(replace(SMALL, rule=rule))
    case.inputs[:, SMALL.channels :] *= 100
    check(kernels, case)


def test_a_request_goes_on_from_a_checkpoint_as_the_first_did(kernels):
    case = Case(SMALL)
    program = case.program(kernels)
    whole = program(case.layout(range(30), [0], [30], [0], {9: 1}), case.pool).clone()
    assert torch.equal(program(case.layout(range(10, 30), [10], [20], [1]), case.pool), whole[10:])


def test_a_nan_reaches_neither_earlier_tokens_nor_other_rows(kernels):
    case = Case(SMALL)
    case.inputs[0] = torch.nan
    program = case.program(kernels)
    alone = program(case.layout(range(1, 9), [0], [8], [0]), case.pool).clone()
    beside = program(case.layout([1, 2, 0, *range(1, 9)], [0, 0], [3, 8], [1, 2]), case.pool)
    assert beside[2].isnan().all()
    assert torch.equal(beside[:2], alone[:2])
    assert torch.equal(beside[3:], alone)


def test_a_fading_memory_skips_the_subnormals_and_the_caller_keeps_them(kernels):
    case = Case(replace(SMALL, rule=Rule.MAMBA))
    case.inputs[0] = 0
    case.operation.filter_bias.zero_()
    case.operation.step_bias.fill_(1)
    case.operation.rate.fill_(-1)
    program = case.program(kernels)
    program(case.layout([1] + [0] * 70, [0], [71], [0]), case.pool)  # e^-90 is subnormal
    magnitudes = floats(case.pool).nan_to_num().abs()
    assert not ((magnitudes > 0) & (magnitudes < torch.finfo().tiny)).any()
    assert np.float32(1e-38) / np.float32(16) > 0


@pytest.mark.parametrize(
    ("complaint", "spoil"),
    [
        ("outside the pool", lambda layout: {"state_tables": layout.state_tables - 1000}),
        ("outside the pool", lambda layout: {"state_tables": layout.state_tables + 1000}),
        ("a short state", lambda layout: {"state_tables": layout.state_tables[:, :0].copy()}),
        ("without a state", lambda layout: {"state_tables": layout.state_tables[:1]}),
        ("without a table", lambda layout: {"state_tables": layout.state_tables[:2]}),
        ("without a table", lambda layout: {"checkpoints": layout.checkpoints - 1}),
    ],
)
@pytest.mark.parametrize("kernels", ["host"], indirect=True)
def test_a_bad_state_table_never_reaches_c(kernels, complaint, spoil):
    case = Case(SMALL)
    layout = case.layout(range(3), [0, 0], [2, 1], [0, 1], {0: 2})
    with pytest.raises(AssertionError, match=complaint):
        case.program(kernels)(replace(layout, **spoil(layout)), case.pool)
