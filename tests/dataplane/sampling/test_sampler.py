"""Draws follow the distribution that transformers defines, and depend on nothing but their row."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import NO_TOKEN
from kvplane.kernels import sampling

VOCAB_SIZE = 700
LOGITS = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 2
BEST = int(LOGITS.argmax())


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On a busy machine, torch's threads wait for each other far longer than they compute."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def sample(logits, draws):
    """`draws` has settings and a position for each row."""
    return sampling.draw(logits, *zip(*draws, strict=True))


def draw(how: SamplingParams, count: int, logits: torch.Tensor = LOGITS) -> torch.Tensor:
    return sample(logits.repeat(count, 1), [(how, position) for position in range(count)])


def probabilities(how: SamplingParams) -> torch.Tensor:
    scores = TemperatureLogitsWarper(how.temperature)(None, LOGITS[None])
    scores = MinPLogitsWarper(how.min_p)(None, scores)
    scores = TopKLogitsWarper(how.top_k or VOCAB_SIZE)(None, scores)
    return TopPLogitsWarper(how.top_p)(None, scores)[0].softmax(0)


def assert_distributed(tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """A chi-squared test, at five standard deviations, with the rare tokens pooled."""
    counts, expected = tokens.bincount(minlength=VOCAB_SIZE), expected * len(tokens)
    assert counts[expected == 0].sum() == 0
    common = expected >= 10
    assert counts[common].all()
    pairs = [*zip(counts[common], expected[common], strict=True)]
    pairs.append((counts[~common].sum(), expected[~common].sum()))
    statistic = sum((count - mean) ** 2 / mean for count, mean in pairs if mean)
    assert statistic < len(pairs) + 5 * (2 * len(pairs)) ** 0.5


FILTERS = [
    SamplingParams(),
    SamplingParams(temperature=0.5),
    SamplingParams(temperature=2.0, top_k=7),
    SamplingParams(top_p=0.5),
    SamplingParams(temperature=3.0, top_p=0.8),  # keeps more than the first candidates
    SamplingParams(top_k=20, top_p=0.7),
    SamplingParams(temperature=1.5, min_p=0.1),
    SamplingParams(temperature=1.5, min_p=0.1, top_k=300, top_p=0.6),
]


@pytest.mark.parametrize("how", FILTERS, ids=range(len(FILTERS)))
def test_draws_at_successive_positions_follow_the_distribution(how):
    assert_distributed(draw(how, 6000), probabilities(how))


def test_draws_with_successive_seeds_follow_the_distribution():
    tokens = sample(
        LOGITS.repeat(6000, 1), [(SamplingParams(seed=seed), 5) for seed in range(6000)]
    )
    assert_distributed(tokens, probabilities(SamplingParams()))


def test_a_draw_does_not_depend_on_its_batch():
    logits = torch.randn(40, VOCAB_SIZE, generator=torch.Generator().manual_seed(1))
    draws = [
        (SamplingParams((0, 0.7, 1)[row % 3], row % 4 * 9, (1, 0.9)[row % 2], 2**64 - 1 - row), row)
        for row in range(40)
    ]
    untouched = logits.clone()
    alone = [int(sample(logits[row : row + 1], draws[row : row + 1])) for row in range(40)]
    assert sample(logits, draws).tolist() == alone
    assert torch.equal(logits, untouched)


def test_rounding_seldom_changes_a_draw():
    flat = LOGITS / 10
    nudged = flat + 1e-4 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(2))
    assert (draw(SamplingParams(), 2000, flat) != draw(SamplingParams(), 2000, nudged)).sum() <= 2


@pytest.mark.parametrize(
    "how",
    [
        SamplingParams(temperature=0),
        SamplingParams(temperature=1e-30),
        SamplingParams(temperature=5e-324),
        SamplingParams(top_k=1),
        SamplingParams(top_p=1e-300),
        SamplingParams(temperature=1e300, top_k=10**30, top_p=1e-9),
    ],
    ids=str,
)
def test_extreme_settings_give_the_best_token(how):
    assert draw(how, 50).tolist() == [BEST] * 50


def test_limits_that_exclude_nothing_change_nothing():
    assert torch.equal(
        draw(SamplingParams(top_k=10**30, top_p=1 - 1e-12), 200), draw(SamplingParams(), 200)
    )


def test_an_impossible_token_is_never_drawn_however_hot():
    logits = torch.full((VOCAB_SIZE,), -torch.inf)
    logits[[3, 699]] = torch.tensor([-50.0, 50.0])
    assert set(draw(SamplingParams(temperature=float("inf")), 100, logits).tolist()) == {3, 699}


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "how",
    [
        SamplingParams(temperature=0),
        SamplingParams(),
        SamplingParams(top_k=5),
        SamplingParams(top_p=0.9),
    ],
    ids=str,
)
def test_a_row_that_is_not_numbers_fails_alone(how, poison):
    logits = LOGITS.repeat(3, 1)
    logits[1, 400] = poison
    first, _, third = draw(how, 3).tolist()
    assert sample(logits, [(how, 0), (how, 1), (how, 2)]).tolist() == [first, NO_TOKEN, third]
