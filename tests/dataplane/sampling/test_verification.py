"""Whatever is drafted, the sampler yields the tokens and logprobs of plain decoding."""

import random
import zlib
from array import array

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from tokenizers import Tokenizer

from kvplane.dataplane.protocol.sampling import SamplingParams, ThinkingBudget
from kvplane.dataplane.runner.interface import (
    NO_TOKEN,
    Batch,
    PromptStretch,
    SamplerState,
    StepOutput,
)
from kvplane.dataplane.runner.prompt_passes import split_off_prompts
from kvplane.dataplane.sampling.grammar import Matcher, Tokens
from kvplane.dataplane.sampling.grammar_trials import compile_grammar
from kvplane.dataplane.sampling.sampler import Sampler
from kvplane.dataplane.sampling.thinking_budget import BudgetedGrammar
from kvplane.kernels.reference.backend import ReferenceKernels

EOS = 0
VOCABULARY = 320
PROMPT = [5, 6, 7]
LENGTH = 24
GREEDY = SamplingParams(temperature=0)
LOGITS = torch.randn(64, VOCABULARY, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def matcher(tokenizer):
    loaded = Tokens(tokenizer.to_str(), VOCABULARY, [EOS]).load()

    def make(lark=None, budget=None):
        grammar = lark and Matcher(compile_grammar(loaded, LLMatcher.grammar_from_lark(lark)))
        return BudgetedGrammar(budget, grammar, loaded) if budget else grammar

    return make


def logits_after(tokens):
    return LOGITS[zlib.crc32(array("i", tokens)) % len(LOGITS)]


class Stream:
    def __init__(self, how, grammar=None, guess=lambda output: []):
        self.state = SamplerState(how, array("i", PROMPT), len(PROMPT), frozenset([EOS]), grammar)
        self.guess = guess
        self.output = []
        self.logprobs = []
        self.yields = []
        self.ended = False

    def take(self, token, logprobs):
        if self.ended:
            return
        self.state.tokens.append(token)
        self.output.append(token)
        self.logprobs.append(logprobs)
        self.ended = token == EOS or len(self.output) == LENGTH
        if (grammar := self.state.grammar) and token != EOS:
            grammar.take(token)
            assert not grammar.fault
            self.ended |= grammar.complete


def decode(*streams):
    sampler = Sampler(ReferenceKernels(torch.device("cpu")), VOCABULARY)
    while live := [stream for stream in streams if not stream.ended]:
        batch = Batch()
        batch.add([1, 2], 0, [0], None)  # a chunk of a prompt
        logits = []
        for row, stream in enumerate(live, 1):
            known = stream.state.tokens.tolist()
            draft = stream.guess(stream.output)
            batch.add([known[-1], *draft], len(known) - 1, [0], stream.state.sampling)
            if draft:
                batch.drafts[row] = len(draft)
            if stream.state.grammar or not stream.state.sampling.plain:
                batch.states[row] = stream.state
            logits += (logits_after(known + draft[:count]) for count in range(len(draft) + 1))
        output = sampler.draw(torch.stack(logits), batch).wait()
        tokens = enumerate(output.tokens)
        for stream, count in zip(live, output.counts[1:], strict=True):
            stream.yields.append(count)
            for _ in range(count):
                at, token = next(tokens)
                stream.take(token, output.logprobs.get(at))
    return streams


def foreseeing(plain, wrong=0.0, length=5):
    chance = random.Random(0)

    def guess(output):
        ahead = (plain.output + [9] * length)[len(output) :][:length]
        return [chance.randrange(VOCABULARY) if chance.random() < wrong else t for t in ahead]

    return guess


def same_with_drafts(how, grammar=lambda: None):
    """Return the plain stream, and the one whose drafts were all right."""
    [plain] = decode(Stream(how, grammar()))
    drafted = decode(*(Stream(how, grammar(), foreseeing(plain, wrong)) for wrong in (0, 0.3, 1)))
    for stream in drafted:
        assert stream.output == plain.output
        assert stream.logprobs == plain.logprobs
    return plain, drafted[0]


@pytest.mark.parametrize(
    "how",
    [GREEDY, SamplingParams(seed=1), SamplingParams(0.7, top_k=20, top_p=0.9, seed=2, min_p=0.05)],
    ids=["greedy", "seeded", "filtered"],
)
def test_a_seed_keeps_its_text_and_not_only_its_distribution(how):
    _, drafted = same_with_drafts(how)
    assert set(drafted.yields[:-1]) <= {6}


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 0.7}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.6}]
)
def test_penalties_count_each_accepted_token_once_and_no_rejected_one(penalty):
    favoured = replace(GREEDY, logit_bias=tuple((token, 4.0) for token in range(5, 11)))
    plain, drafted = same_with_drafts(replace(favoured, **penalty))
    assert plain.output != decode(Stream(favoured))[0].output
    assert drafted.yields[0] == 6


@pytest.mark.parametrize("min_tokens", range(1, 9))
def test_min_tokens_ends_at_its_token_inside_a_draft(min_tokens):
    plain, _ = same_with_drafts(replace(GREEDY, logit_bias=((EOS, 100.0),), min_tokens=min_tokens))
    assert plain.output.index(EOS) == min_tokens


def test_a_bad_word_is_seen_across_the_output_and_the_draft():
    how = replace(GREEDY, logit_bias=((9, 100.0), (10, 50.0)), bad_words=((9, 9, 9, 9),))
    plain, _ = same_with_drafts(how)
    assert plain.output == [9, 9, 9, 10] * 6
    assert decode(Stream(how, guess=lambda _: [9] * 5))[0].output == plain.output


def test_each_token_of_a_draft_has_its_own_logprobs():
    _, drafted = same_with_drafts(SamplingParams(seed=3, logprobs=2, presence_penalty=1.0))
    for at, (token, entry) in enumerate(zip(drafted.output, drafted.logprobs, strict=True)):
        expected = logits_after(PROMPT + drafted.output[:at]).log_softmax(0)
        assert entry.logprob == pytest.approx(expected[token].item())
        assert entry.top_ids == expected.topk(2).indices.tolist()


@pytest.mark.parametrize("thought", range(6))
def test_the_rows_after_a_thought_that_ends_inside_a_draft_are_masked(matcher, tokenizer, thought):
    lark = f'start: /[a-z]{{{thought}}}/ "</think>" /[0-9]{{6}}/'
    plain, drafted = same_with_drafts(SamplingParams(seed=4), lambda: matcher(lark))
    assert tokenizer.decode(plain.output).partition("</think>")[2].isdecimal()
    assert set(drafted.yields[:-1]) == {6}


@pytest.mark.parametrize("lark", [None, 'start: /[a-z]*/ "</think>" /[0-9]{9}/'])
@pytest.mark.parametrize("tokens", [0, 1, 5, 6, 7])
def test_a_thinking_budget_runs_out_at_its_token_inside_a_draft(matcher, tokenizer, tokens, lark):
    closing = tuple(tokenizer.encode("</think>").ids)
    budget = ThinkingBudget(tokens=tokens, parser="qwen3", opened=True, closing=closing)
    rambling = replace(GREEDY, logit_bias=((tokenizer.token_to_id("a"), 100.0),))
    plain, drafted = same_with_drafts(rambling, lambda: matcher(lark, budget))
    assert tokenizer.decode(plain.output).startswith("a" * tokens + "</think>")
    assert max(drafted.yields) == 6, "the answer is drafted as any other"
    past_it = Stream(rambling, matcher(lark, budget), lambda _: [tokenizer.token_to_id("a")] * 5)
    assert decode(past_it)[0].output == plain.output


@pytest.mark.parametrize("forbidden", ["x", "<|end|>"])
def test_a_draft_that_the_grammar_forbids_does_no_harm(matcher, tokenizer, forbidden):
    lark = 'start: digits "!"\ndigits[stop="-"]: /[0-9]{8}/'  # which llguidance cannot roll back
    [plain] = decode(Stream(GREEDY, matcher(lark)))

    def guess(output):
        return [*plain.output[len(output) :][:1], tokenizer.token_to_id(forbidden), 9]

    assert decode(Stream(GREEDY, matcher(lark), guess))[0].output == plain.output


@pytest.mark.parametrize(
    ("drawn", "tokens"),
    [
        ([8, 9, 4], [8, 9, 4]),
        ([8, 3, 4], [8, 3]),
        ([3, 9, NO_TOKEN], [3]),
        ([8, NO_TOKEN, 4], [8]),
        ([NO_TOKEN, 9, 4], []),
    ],
)
def test_a_row_yields_its_draws_up_to_the_first_that_differs_or_fails(drawn, tokens):
    batch = Batch(drafts={0: 2})
    batch.add([7, 8, 9], 3, [0], GREEDY)
    batch.add([7], 3, [1], GREEDY)
    output = StepOutput.of_draws(batch, [*drawn, 5])
    assert output.tokens == [*tokens, 5]
    assert output.counts == [len(tokens), 1]
    assert output.failed == ([] if tokens else [0])


def test_a_draft_keeps_its_row_beside_a_prompt_that_is_scored():
    batch = Batch(drafts={1: 2}, prompt_stretches={0: PromptStretch(0, [2, 3], 0)})
    batch.add([1, 2], 0, [0], None)
    batch.add([7, 8, 9], 3, [1], GREEDY)
    _, rest = split_off_prompts(batch)
    assert [rest.token_ids[index] for index in rest.wanted()] == [7, 8, 9]
