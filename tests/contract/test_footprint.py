import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvplane.contract.footprint import Footprint

footprints = st.builds(
    Footprint,
    block_size=st.integers(1, 8),
    windows=st.lists(st.integers(0, 20), min_size=1, max_size=3).map(tuple),
    state_blocks=st.sampled_from([0, 0, 1, 7]),
)


def blocks_touched(footprint, computed, chunk):
    """Count, token by token, the blocks that the next `chunk` tokens attend to or write."""
    return footprint.state_blocks + sum(
        len({p // footprint.block_size for p in range(first, computed + chunk)})
        for window in footprint.windows
        for first in [max(0, computed - window + 1) if window else 0]
    )


@given(footprints, st.integers(0, 60), st.integers(1, 12))
def test_peak_is_what_a_step_touches(footprint, computed, chunk):
    expected = blocks_touched(footprint, computed, chunk)
    assert footprint.peak(computed, chunk) == expected
    assert footprint.peak(np.array([computed]), np.array([chunk])).tolist() == [expected]


@given(footprints, st.integers(1, 60), st.integers(1, 12))
def test_blocks_bounds_every_peak_within_a_block_a_group(footprint, tokens, max_chunk):
    highest = max(footprint.peak(c, min(max_chunk, tokens - c)) for c in range(tokens))
    assert highest <= footprint.blocks(tokens, max_chunk) <= highest + len(footprint.windows)


@given(footprints, st.integers(0, 60), st.integers(0, 20))
def test_the_largest_chunk_fits_and_one_more_token_does_not(footprint, computed, free):
    chunk = footprint.largest_chunk(computed, free)
    assert chunk >= 0
    assert footprint.growth(computed, chunk) <= free < footprint.growth(computed, chunk + 1)


def test_most_tokens_is_the_longest_that_fits():
    assert Footprint(16).most_tokens(10, 2048, up_to=8192) == 160
    assert Footprint(16).most_tokens(1000, 2048, up_to=8192) == 8192
    assert Footprint(4, (0, 8)).most_tokens(20, 4, up_to=8192) == 64
