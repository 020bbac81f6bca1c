"""Logprobs, penalties and grammars, in the real engine with a real model's code."""

import json
import re
from collections import Counter

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from scipy.stats import chisquare
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import GrammarError
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.threaded import Threaded
from kvplane.dataplane.sampling.grammar import Grammars, Tokens
from support.world import World, output_of

EOS, BLOCK_SIZE, BLOCKS = 0, 8, 128
PROMPT = [(7 * at * at + 3 * at) % 300 + 4 for at in range(150)]
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def runner(tiny_model):
    runner = ModelRunner(tiny_model, dtype="float32", block_size=BLOCK_SIZE)
    runner.allocate(BLOCKS)
    runner.allocate_swap(0.01)
    return runner


@pytest.fixture(scope="module")
def logits_of(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([list(tokens)])).logits[0].detach()


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(Tokens(tokenizer.to_str(), tokenizer.get_vocab_size() + 40, [EOS]))


def world_with(runner, **settings):
    roomy = {"kv_blocks": BLOCKS, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    return World(model=runner, block_size=BLOCK_SIZE, **roomy | settings)


def finish(world, request, disturbed=False):
    """Run a request to its end, and return the logprobs of each of its tokens."""
    logprobs = []
    while request.outcome is None:
        logprobs += world.step().logprobs.get(request.id, [])
        if disturbed and request.preemptions < len(logprobs) + 2 and request.account.table:
            world.submit([5, 6], 1, priority=-1, sampling=GREEDY)
    world.drain()
    return logprobs


def of_prompt(world, request):
    [logprobs] = (
        t.prompt_logprobs[request.id] for t in world.turns if request.id in t.prompt_logprobs
    )
    return logprobs


def assert_logprobs(reported, logits, tokens, alternatives):
    expected = logits.log_softmax(1)
    assert len(reported) == len(tokens)
    for entry, row, token in zip(reported, expected, tokens, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert entry.top_ids == row.topk(alternatives).indices.tolist()
        assert entry.top_logprobs == pytest.approx(row[entry.top_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("budget", [512, 37])
def test_logprobs_are_the_models_own_for_prompt_and_output(runner, logits_of, budget):
    world = world_with(runner, max_num_batched_tokens=budget)
    world.submit(PROMPT, 1, sampling=GREEDY)  # so that the prompt is cached
    world.drain()
    how = SamplingParams(0.7, seed=3, repetition_penalty=1.3, logprobs=3, prompt_logprobs=2)
    plain = world.submit(PROMPT[:20], 12, sampling=GREEDY)
    request = world.submit(PROMPT, 12, sampling=how)
    other = world.submit(PROMPT[5:30], 12, sampling=replace(GREEDY, logprobs=7, prompt_logprobs=0))
    reported = finish(world, request)
    logits = logits_of(request.account.tokens[:-1])
    assert_logprobs(of_prompt(world, request), logits[: len(PROMPT) - 1], PROMPT[1:], 2)
    assert_logprobs(reported, logits[len(PROMPT) - 1 :], output_of(request), 3)
    assert_logprobs(of_prompt(world, other), logits_of(PROMPT[5:29]), PROMPT[6:30], 0)
    assert output_of(plain) == logits_of(plain.account.tokens[:-1])[19:].argmax(1).tolist()


@pytest.mark.parametrize(
    "change",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.9},
        {"presence_penalty": -2.0},
        {"presence_penalty": 1.5, "logit_bias": ((9, 3.0), (10, 3.5), (11, -100.0))},
    ],
    ids=str,
)
def test_penalties_and_bias_choose_the_token_that_their_definitions_give(runner, logits_of, change):
    how, prompt = replace(GREEDY, **change), PROMPT[:10]
    world = world_with(runner)
    plain, request = (world.submit(prompt, 30, sampling=each) for each in (GREEDY, how))
    world.drain()
    tokens = request.account.tokens.tolist()
    assert output_of(request) != output_of(plain)
    for end, logits in list(enumerate(logits_of(tokens[:-1]), 1))[len(prompt) - 1 :]:
        for token, bias in how.logit_bias:
            logits[token] += bias
        repetition = RepetitionPenaltyLogitsProcessor(how.repetition_penalty)
        [logits] = repetition(torch.tensor([tokens[:end]]), logits[None])
        for token, count in Counter(tokens[len(prompt) : end]).items():
            logits[token] -= how.presence_penalty + how.frequency_penalty * count
        assert logits.argmax() == tokens[end]


def test_no_stop_token_comes_before_min_tokens(runner):
    world, how = world_with(runner), replace(GREEDY, logit_bias=((EOS, 100.0),), min_tokens=5)
    request = world.submit(PROMPT[:9], 30, sampling=how, stop_token_ids=frozenset({EOS}))
    world.drain()
    assert (request.outcome, output_of(request).index(EOS)) == ("stop", 5)


def test_sampled_frequencies_follow_the_models_distribution(runner, logits_of):
    world, prompt = world_with(runner, max_num_seqs=100), PROMPT[:3]
    requests = [world.submit(prompt, 1, sampling=SamplingParams(seed=seed)) for seed in range(3000)]
    world.drain()
    expected = logits_of(prompt)[-1].double().softmax(0) * len(requests)
    counts = torch.tensor([output_of(r)[0] for r in requests]).bincount(minlength=len(expected))
    common = expected >= 5
    pooled = ([*each[common].tolist(), each[~common].sum().item()] for each in (counts, expected))
    assert chisquare(*pooled).pvalue > 0.001


@pytest.mark.parametrize("swap_blocks", [0, 32])
def test_eviction_after_every_token_changes_nothing(runner, grammars, swap_blocks):
    pattern = LLMatcher.grammar_from_regex("([a-m][0-9] ){12}")
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    how = SamplingParams(1.2, seed=11, grammar=pattern, logprobs=2, prompt_logprobs=1, **penalties)
    results = []
    for disturbed in (False, True):
        settings = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "swap_blocks": swap_blocks}
        world = world_with(runner, prefix_caching=False, **settings)
        request = world.submit(PROMPT[:40], 50, sampling=how, grammar=grammars.matcher(pattern))
        logprobs = finish(world, request, disturbed), of_prompt(world, request)
        results.append((output_of(request), [e.logprob for part in logprobs for e in part]))
    assert request.preemptions > len(output_of(request)) == 36
    assert bool(request.swaps) == bool(swap_blocks)
    assert results[1] == (results[0][0], pytest.approx(results[0][1], abs=1e-4))


@pytest.mark.parametrize("stop_token_ids", [{EOS}, set()])
@pytest.mark.parametrize("pattern", ["(yes|no)", "[0-9]{1,4}", ""])
def test_a_request_stops_with_its_grammar(runner, grammars, tokenizer, pattern, stop_token_ids):
    world, grammar = world_with(runner), LLMatcher.grammar_from_regex(pattern)
    requests = [
        world.submit(
            PROMPT[:5],
            20,
            sampling=SamplingParams(seed=seed, grammar=grammar, min_tokens=seed),
            stop_token_ids=frozenset(stop_token_ids),
            grammar=grammars.matcher(grammar),
        )
        for seed in range(8)
    ]
    world.drain()
    for request in requests:
        assert request.outcome == "stop"
        assert re.fullmatch(pattern, tokenizer.decode(output_of(request)))


def test_short_prompts_are_scored_together(runner, monkeypatch):
    passes, logits = [], runner.logits
    monkeypatch.setattr(runner, "logits", lambda batch: passes.append(batch) or logits(batch))
    world = world_with(runner, max_num_seqs=30)
    for first in range(30):
        world.submit(PROMPT[first:][:8], 1, sampling=replace(GREEDY, prompt_logprobs=1))
    assert [len(each) for each in world.step().prompt_logprobs.values()] == [7] * 30
    assert [len(batch.token_ids) for batch in passes] == [128, 30 * 7 - 128, 30]


def schema(**fields):
    return LLMatcher.grammar_from_json_schema(json.dumps(fields))


CHAIN = "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(5000)) + 'a5000: "x"'


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        (schema(type="strnig"), "strnig"),
        (schema(type="integer", minimum=3, maximum=2), "minimum"),
        (LLMatcher.grammar_from_lark(CHAIN), "nests too deeply"),
        (LLMatcher.grammar_from_regex("a?" * 60000), "takes over 3 s"),
    ],
    ids=["unknown type", "unsatisfiable", "overflows the stack", "never compiles"],
)
def test_a_bad_grammar_is_named_and_harms_no_other(grammars, grammar, complaint):
    assert grammars.known(grammar) is None
    for compile_it in (grammars.matcher, grammars.known):
        with pytest.raises(GrammarError, match=complaint):
            compile_it(grammar)
    assert not grammars.matcher(schema(const=complaint)).complete


def test_bridges_change_no_token_and_no_logprob(runner, grammars):
    def run(bridge):
        world, coming = world_with(Threaded(runner), max_num_seqs=3), list(range(9))

        def arrive():
            if coming:
                seed = coming.pop()
                steered = SamplingParams(
                    seed=seed, frequency_penalty=1.0, logprobs=1, prompt_logprobs=0
                )
                digits = grammars.matcher(LLMatcher.grammar_from_regex("[0-9]{3}"))
                how = replace(steered, grammar="digits"), steered, SamplingParams(seed=seed)
                grammar = None if seed % 3 else digits
                world.submit(PROMPT[seed:12], 4 + seed, sampling=how[seed % 3], grammar=grammar)

        while coming or world.live.unended:
            if world.takes_commands:
                arrive()
            world.step(arrive if bridge else None, bridge)
        assert bool(world.totals()["bridges"]) == bool(bridge)
        logprobs = {
            (request.id, at): entry.logprob
            for request in world.requests
            for at, entry in enumerate(
                entry for turn in world.turns for entry in turn.logprobs.get(request.id, [])
            )
        }
        return [(request.outcome, output_of(request)) for request in world.requests], logprobs

    (outputs, logprobs), bridged = run(0), run(3)
    assert {outcome for outcome, _ in outputs} == {"stop", "length"}
    assert bridged == (outputs, pytest.approx(logprobs, abs=1e-3))
