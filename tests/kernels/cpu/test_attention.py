"""Paged attention: the C back end against the reference, with NaN in every unused slot."""

import random

import pytest
import torch

from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Attend, Buffer, Embed, Heads, Norm, Rotations
from kvplane.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
FP8 = torch.float8_e4m3fn
DTYPES = [torch.float32, torch.bfloat16, torch.float16, FP8]
RAGGED = [(0, 1), (0, 2), (15, 1), (16, 1), (63, 2), (64, 1), (0, 131), (200, 1), (77, 70), (5, 9)]
"""Rows as (tokens in the cache, new tokens), around the edges of blocks and of chunks of keys."""


def program(kernels, heads, qkv_table, rotated=1.0, **attention):
    """Attention in layer 1, over queries, keys and values that are rows of a table."""
    qkv = Buffer(qkv_table.shape[1])
    out = Buffer(heads.query * heads.size)
    rotations = Buffer(int(heads.size * (rotated or 1)))
    frequencies = 1000.0 ** -torch.linspace(0, 1, rotations.width // 2)
    attention.setdefault("scale", heads.size**-0.5)
    return kernels.prepare(
        [
            Embed(kernels.pack(qkv_table), qkv),
            Rotations(frequencies, 1.1, rotations),
            Attend(qkv, rotations if rotated else None, heads, 1, out, **attention),
        ]
    )


def check(
    kernels, heads, rows, dtype=torch.float32, block_size=16, spread=1.0, shared_blocks=0, **extras
):
    """With a window, attention is in the second of two groups, whose past ends at the window."""
    torch.manual_seed(0)
    window = extras.get("window", 0)
    windows = (0, window) if window else (0,)
    groups = len(windows)
    counts = [((start + length - 1) // block_size + 1) * groups for start, length in rows]
    free = random.Random(0).sample(range(sum(counts) + 2), sum(counts) + 2)
    cache = torch.full(heads.cache_shape(2, len(free), block_size), torch.nan).to(dtype)
    tables = [[free.pop() for _ in range(count)] for count in counts]
    for table, (start, _) in zip(tables, rows, strict=True):
        table[:shared_blocks] = tables[0][:shared_blocks]
        first = max(0, start - window + 1) if window else 0
        past = torch.arange(first, start)
        blocks = torch.tensor(table[groups - 1 :: groups])[past // block_size]
        history = torch.randn(len(past), 2, heads.kv, heads.size) * spread
        cache[1][:, blocks, :, past % block_size] = history.to(dtype)
        for behind in range(first // block_size):
            table[2 * behind + 1] = -1
    starts, lengths = zip(*rows, strict=True)
    layout = Layout.of(range(sum(lengths)), starts, lengths, tables, [], block_size, windows)
    qkv_table = torch.randn(sum(lengths), (heads.query + 2 * heads.kv) * heads.size) * spread

    expected_cache, extras["group"] = cache.clone(), groups - 1
    expected = program(REFERENCE, heads, qkv_table, **extras)(layout, expected_cache)
    actual = program(kernels, heads, qkv_table, **extras)(layout, cache)
    rounding = torch.finfo(dtype).eps
    tolerance = 1e-5 * spread**3
    if dtype != torch.float32:  # A prefill may be in fixed point, which is as fine as float16.
        tolerance = 2 * torch.finfo(torch.float16).eps
    # A rotated key that differs in its last bit may round to the neighbouring value.
    if not torch.equal(cache.float().nan_to_num(), expected_cache.float().nan_to_num()):
        tolerance = max(tolerance, rounding / 4)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(
        cache.float(), expected_cache.float(), atol=1e-5, rtol=rounding, equal_nan=True
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_ragged_batches_on_shuffled_blocks(kernels, size, dtype):
    check(kernels, Heads(6, 2, size), RAGGED, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [2, 24, 80])
def test_other_head_sizes(kernels, size, dtype):
    check(kernels, Heads(2, 1, size), RAGGED, dtype)


@pytest.mark.parametrize("block_size", [1, 4, 7, 32, 128])
def test_block_sizes(kernels, block_size):
    check(kernels, Heads(4, 2, 64), RAGGED, block_size=block_size)


@pytest.mark.parametrize(("query", "kv"), [(3, 3), (9, 3), (8, 1), (22, 2)])
@pytest.mark.parametrize("rows", [RAGGED, [(150, 1)], [(3, 300)]], ids=["ragged", "one", "long"])
def test_query_groups(kernels, query, kv, rows):
    check(kernels, Heads(query, kv, 64), rows)


@pytest.mark.parametrize("window", [1, 2, 16, 33, 64, 150])
@pytest.mark.parametrize(("query", "block_size"), [(1, 16), (4, 7)])
def test_nothing_behind_a_window_is_read(kernels, window, query, block_size):
    rows = [*RAGGED, (300, 1), (130, 300)]
    check(kernels, Heads(query, 1, 64), rows, block_size=block_size, window=window)


def test_a_window_in_bfloat16(kernels):
    check(kernels, Heads(4, 1, 64), [*RAGGED, (130, 300)], torch.bfloat16, block_size=7, window=33)


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("length", [1, 150], ids=["decode", "prefill"])
def test_a_row_has_the_same_bits_beside_rows_of_nan(kernels, length, window, dtype):
    """Alone, the row is shared among more threads."""
    heads = Heads(5, 1, 80)
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(1 + length, 7 * heads.size, generator=generator)
    qkv[0] = torch.nan
    cache = torch.randn(heads.cache_shape(2, 6, 256), generator=generator)
    cache[:, :, 1:] = torch.nan
    attend = program(kernels, heads, qkv, window=window)

    def beside(others):
        token_ids = [0] * 2 * others + list(range(1, 1 + length))
        tables = [[block] for block in range(others, -1, -1)]
        lengths = [2] * others + [length]
        layout = Layout.of(token_ids, [100] * len(tables), lengths, tables, [], 256)
        return attend(layout, cache.to(dtype))[-length:].clone()

    assert torch.equal(beside(0), beside(5))


@pytest.mark.parametrize(
    ("dtype", "query", "window"),
    [(torch.float32, 1, 0), (torch.bfloat16, 3, 21), (FP8, 5, 0)],
    ids=str,
)
def test_a_token_has_the_same_bits_in_a_draft_as_in_a_step_of_its_own(
    kernels, dtype, query, window
):
    heads = Heads(query, 1, 64)
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(17, (query + 2) * heads.size, generator=generator)
    cache = torch.randn(heads.cache_shape(2, 1, 128), generator=generator).to(dtype)
    attend = program(kernels, heads, qkv, window=window)

    def step(tokens):
        layout = Layout.of(tokens, [75 + tokens[0]], [len(tokens)], [[0]], [], 128)
        return attend(layout, cache).clone()

    alone = torch.cat([step([token]) for token in range(len(qkv))])
    for length in (2, 3, 6, 17):
        assert torch.equal(step(range(length)), alone[:length])


def attend_in_one_block(kernels, qkv, dtype):
    """One head of a prompt, whose rows are a query, a key and a value."""
    tokens = len(qkv)
    heads = Heads(1, 1, qkv.shape[1] // 3)
    layout = Layout.of(range(tokens), [0], [tokens], [[0]], [], tokens)
    cache = torch.zeros(heads.cache_shape(2, 1, tokens), dtype=dtype)
    return program(kernels, heads, qkv)(layout, cache)


@pytest.mark.parametrize("magnitude", [0.0, 1e-9, 1.0, 1e9])
@pytest.mark.parametrize("shape", ["even", "one dimension"])
def test_fixed_point_neither_overflows_nor_loses_small_values(kernels, shape, magnitude):
    """Each query equals its key and all values are alike, so every sum is as large as can be."""
    head = torch.ones(64) if shape == "even" else torch.eye(64)[0]
    qkv = torch.cat((-head, -head, head * magnitude)).repeat(130, 1)
    actual = attend_in_one_block(kernels, qkv, torch.bfloat16)
    expected = attend_in_one_block(REFERENCE, qkv, torch.bfloat16)
    torch.testing.assert_close(actual, expected, atol=0, rtol=2e-3)


def test_a_huge_value_does_not_blur_the_tokens_before_it(kernels):
    qkv = torch.randn(40, 192, generator=torch.Generator().manual_seed(0))
    qkv[30, 64:] *= 1000
    actual = attend_in_one_block(kernels, qkv, torch.float16)
    expected = attend_in_one_block(REFERENCE, qkv, torch.float16)
    torch.testing.assert_close(actual[:30], expected[:30], atol=2e-3, rtol=0)


@pytest.mark.parametrize("column", [0, 64, 128], ids=["query", "key", "value"])
def test_a_nan_is_not_rounded_away(kernels, column):
    qkv = torch.ones(5, 192)
    qkv[4, column] = torch.nan
    assert attend_in_one_block(kernels, qkv, torch.float16)[4, 0].isnan()


@pytest.mark.parametrize("size", [24, 128])
def test_head_norms_and_another_scale(kernels, size):
    weights = torch.rand(2, size, generator=torch.Generator().manual_seed(0)) + 0.5
    norms = Norm(weights[0], 0.1), Norm(weights[1], 0.3)
    check(kernels, Heads(4, 2, size), RAGGED, head_norms=norms, scale=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
def test_heads_of_512(kernels, dtype):
    check(kernels, Heads(2, 1, 512), [(70, 1), (60, 30)], dtype)


@pytest.mark.parametrize("rotated", [0, 0.25])
def test_rotations_may_turn_part_of_a_head_or_none(kernels, rotated):
    norm = Norm(torch.linspace(0.5, 1.5, 24), 0.1)
    check(kernels, Heads(4, 2, 24), RAGGED, rotated=rotated, value_norm=norm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("window", [0, 20])
def test_sinks_that_take_none_some_or_all_of_the_attention(kernels, window, dtype):
    sinks = torch.tensor([-torch.inf, -3, 0, 2, 5, 200])
    check(kernels, Heads(6, 2, 32), RAGGED, dtype, window=window, sinks=sinks)


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
def test_unlike_layers_share_a_page_and_a_later_one_borrows(kernels, dtype):
    """The last layer's output needs the second's keys and values, beside the first's."""
    torch.manual_seed(0)
    layers = [
        (Heads(2, 2, 16), {"page_column": 0}),
        (Heads(2, 1, 48), {"page_column": 32}),
        (Heads(3, 1, 48), {"page_column": 32, "borrows": True}),
    ]
    tables = [torch.randn(30, width) for width in (96, 192, 144)]
    steps = [([0, 0], [20, 9]), ([20, 9], [1, 3])]

    def run(back_end):
        operations = []
        for (heads, place), table in zip(layers, tables, strict=True):
            qkv = Buffer(table.shape[1])
            out = Buffer(heads.query * heads.size)
            attend = Attend(qkv, None, heads, 0, out, 0.1, **place)
            operations += [Embed(back_end.pack(table), qkv), attend]
        attend = back_end.prepare(operations)
        cache = torch.full(Heads(1, 3, 32).cache_shape(1, 3, 16), torch.nan).to(dtype)
        outputs = [
            attend(Layout.of(range(sum(n)), starts, n, [[2, 0], [1]], [], 16), cache).clone()
            for starts, n in steps
        ]
        return torch.cat(outputs), cache.float().nan_to_num()

    torch.testing.assert_close(run(kernels), run(REFERENCE), atol=2e-3, rtol=0)


def test_rows_may_share_their_first_blocks(kernels):
    check(kernels, Heads(4, 2, 64), [(32, 1), (32, 20), (50, 1)], shared_blocks=2)


def test_huge_scores_do_not_overflow(kernels):
    check(kernels, Heads(4, 2, 64), RAGGED, spread=10.0)


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
def test_the_cache_holds_keys_and_values_over_their_scales(kernels, dtype):
    check(kernels, Heads(4, 2, 64), RAGGED, dtype, cache_scales=(0.3, 1.7))


def every_value_of(dtype):
    if dtype == FP8:
        return torch.arange(256, dtype=torch.uint8).view(dtype)
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def test_every_fp8_value_is_read_as_in_torch(kernels):
    """Both scores are equal and the new value is zero, so the token gets half of the old one."""
    heads = Heads(1, 1, 256)
    cache = torch.zeros(heads.cache_shape(2, 1, 4), dtype=FP8)
    cache[1, 1, 0, 0, 0] = every_value_of(FP8)
    layout = Layout.of([0], [1], [1], [[0]], [], 4)
    out = program(kernels, heads, torch.zeros(1, 768))(layout, cache)
    expected = every_value_of(FP8).float() / 2
    torch.testing.assert_close(out[0], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_values_round_into_the_cache_as_in_torch(kernels, dtype):
    exact = every_value_of(dtype).float()
    ties = exact / 2 + exact.roll(1) / 2
    extremes = torch.tensor([449, 464, -480, 65519.9, 65520, 3.4e38, -torch.inf, 1e-30]).repeat(32)
    values = torch.cat((exact, ties, ties * (1 + 2e-7), ties * (1 - 2e-7), extremes))
    values = values.view(-1, 256)
    rows, heads = len(values), Heads(1, 1, 256)
    cache = torch.zeros(heads.cache_shape(2, rows, 1), dtype=dtype)
    layout = Layout.of(range(rows), [0] * rows, [1] * rows, [[i] for i in range(rows)], [], 1)
    program(kernels, heads, torch.cat((torch.zeros(rows, 512), values), dim=1))(layout, cache)
    stored = cache[1, 1].view(-1, 256).float()
    if dtype == FP8:
        values = values.clamp(-448, 448)
    torch.testing.assert_close(stored, values.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("block", [-1, 3])
def test_a_block_outside_the_pool_never_reaches_c(kernels, block):
    heads = Heads(1, 1, 16)
    layout = Layout.of([0], [0], [1], [[block]], [], 4)
    with pytest.raises(AssertionError, match="outside the pool"):
        program(kernels, heads, torch.ones(1, 48))(layout, torch.zeros(heads.cache_shape(2, 3, 4)))


def test_heads_beyond_the_page_never_reach_c(kernels):
    heads = Heads(1, 1, 16)
    attend = program(kernels, heads, torch.ones(1, 48), page_column=1)
    with pytest.raises(AssertionError, match="outside the page"):
        attend(Layout.of([0], [0], [1], [[0]], [], 4), torch.zeros(heads.cache_shape(2, 3, 4)))
