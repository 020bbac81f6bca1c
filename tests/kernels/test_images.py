"""What images change in a step, in numbers small enough to work by hand."""

import pytest
import torch

from kvplane.kernels.images import Span
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Attend, Buffer, Embed, EmbedImages, Heads
from kvplane.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
SPANS = [Span(1, 6, grid=(2, 3)), Span(8, 4, grid=(2, 2))]
POSITIONS = [
    [0, 0, 0],
    *([1, row, column] for row in (1, 2) for column in (1, 2, 3)),
    [4, 4, 4],
    *([5, row, column] for row in (5, 6) for column in (5, 6)),
    [7, 7, 7],
    [8, 8, 8],
]


def after_a_text_row(start, length, spans):
    ids = [9] * (2 + length)
    how = {"spans": {1: spans}, "image_token_id": 4}
    return Layout.of(ids, [3, start], [2, length], [[0], [1]], [], block_size=16, **how)


def test_rotary_positions_do_not_depend_on_where_chunks_begin_and_end():
    for start in range(len(POSITIONS)):
        for end in range(start + 1, len(POSITIONS) + 1):
            layout = after_a_text_row(start, end - start, SPANS)
            assert layout.rotary_positions.tolist() == [[3] * 3, [4] * 3, *POSITIONS[start:end]]
            assert layout.images.cut == any(span.start < end < span.end for span in SPANS)


def test_only_the_part_of_an_image_in_the_chunk_is_embedded():
    spans = [Span(1, 3, embeddings=torch.tensor([[10.0], [20.0], [30.0]])), Span(5, 2), Span(9, 2)]
    layout = after_a_text_row(2, 6, spans)
    assert layout.token_ids.tolist() == [9, 9, 4, 4, 9, 4, 4, 9]
    out = Buffer(1)
    program = REFERENCE.prepare(
        [Embed(REFERENCE.pack(torch.ones(10, 1)), out), EmbedImages(out, 2)]
    )
    embedded = program(layout, torch.zeros(1, 2, 2, 1, 16, 1))
    assert embedded.flatten().tolist() == [1, 1, 40, 60, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("window", "bidirectional", "seen"),
    [
        (0, False, ["0", "01", "012", "0123", "01234", "012345"]),
        (0, True, ["0", "0123", "0123", "0123", "012345", "012345"]),
        (2, True, ["0", "0123", "123", "23", "345", "45"]),
    ],
)
def test_a_token_sees_the_rest_of_its_image_and_a_window_limits_only_its_past(
    window, bidirectional, seen
):
    """Every score is 0, and each position's value is a column of its own."""
    heads = Heads(1, 1, 6)
    spans = {0: [Span(1, 3), Span(4, 2)]}
    layout = Layout.of(range(6), [0], [6], [[0]], [], 16, (window,), spans=spans)
    how = {"window": window, "bidirectional": bidirectional}
    attention = REFERENCE.prepare_attention(
        [Attend(Buffer(18), None, heads, 0, Buffer(6), 1, **how)]
    )
    attention.begin(layout, torch.zeros(heads.cache_shape(1, 1, 16)))
    weights = attention.attend(0, torch.cat((torch.zeros(6, 12), torch.eye(6)), dim=1))
    assert ["".join(str(int(key)) for key in row.nonzero()) for row in weights] == seen
