"""The n-gram drafter copies from a request's own tokens, and does bounded work in a step."""

from array import array

import pytest

from kvplane.dataplane.drafting.ngram import INDEXED_IN_A_STEP, NgramDrafter
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import DraftAsk

TEXT = list(range(100, 160))


def drafter_with(**fields):
    return NgramDrafter(SpeculativeConfig.of({"method": "ngram"} | fields))


def ask(tokens, most=16, number=1):
    return DraftAsk(
        number=number,
        tokens=array("i", tokens),
        most=most,
        read=0,
        block_table=(),
        sampling=SamplingParams(),
        state=None,
    )


@pytest.mark.parametrize(("match", "length"), [(0, 0), (1, 0), (2, 2), (7, 7), (30, 16)])
def test_the_longer_the_match_the_longer_the_draft(match, length):
    [draft] = drafter_with().propose([ask([*TEXT, 1, *TEXT[:match]])])
    assert draft == TEXT[match : match + length]


def test_a_match_under_prompt_lookup_min_gives_nothing():
    drafts = [
        drafter_with(prompt_lookup_min=5).propose([ask([*TEXT, 1, *TEXT[:match]], most=3)])
        for match in (4, 5)
    ]
    assert drafts == [[[]], [TEXT[5:8]]]


@pytest.mark.parametrize(("longest", "first"), [(12, TEXT[12]), (2, 7)])
def test_the_longest_match_within_prompt_lookup_max_beats_the_latest(longest, first):
    tokens = [*TEXT, *TEXT[10:12], 7, 8, *TEXT[:12]]
    assert drafter_with(prompt_lookup_max=longest).propose([ask(tokens)])[0][0] == first


def test_a_copy_that_runs_into_itself_repeats():
    assert drafter_with().propose([ask([1, 2, 3] * 4, most=7)]) == [[1, 2, 3, 1, 2, 3, 1]]


@pytest.mark.parametrize(
    ("edit", "resumes"), [([9], True), ([], True), ([9, 9, 9], True), (range(1, 30), False)]
)
def test_one_token_is_enough_for_a_copy_to_resume_after_a_short_edit(edit, resumes):
    drafter = drafter_with()
    tokens = [*TEXT, 7, *TEXT[:20]]
    assert drafter.propose([ask(tokens, most=2)]) == [TEXT[20:22]]
    [draft] = drafter.propose([ask([*tokens, *edit, TEXT[21]], most=6)])
    assert draft == (TEXT[22:28] if resumes else [])


def test_the_output_is_found_as_it_grows():
    drafter = drafter_with()
    for end in range(2, 3000, 7):  # so far that the index is made anew on the way
        assert drafter.propose([ask(range(end))]) == [[]]
    assert drafter.propose([ask([*range(3000), *range(2900, 2912)], most=2)]) == [[2912, 2913]]


def test_no_request_drafts_from_another():
    drafter = drafter_with()
    assert drafter.propose([ask(TEXT), ask(TEXT[:30], number=2)]) == [[], []]
    drafter.forget(1)
    assert drafter.propose([ask(TEXT[:30])]) == [[]]


@pytest.mark.parametrize("period", [1, 2, 1000])
def test_long_prompts_are_indexed_over_several_steps_and_hold_up_no_other(period):
    long = [*range(period)] * (3 * INDEXED_IN_A_STEP // 2 // period)
    asks = [ask(long, most=1), ask(long, most=1, number=2), ask([1, 2, 3, 1, 2], most=1, number=3)]
    drafter = drafter_with()
    steps = [drafter.propose(asks) for _ in range(4)]
    assert steps[0] == [[], [], [3]]
    assert steps[1] == [[0], [], [3]]
    assert steps[3] == [[0], [0], [3]]
