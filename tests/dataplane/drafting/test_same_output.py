"""In float32, the real engine gives the same tokens and logprobs with speculation on and off."""

import math

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from kvplane.dataplane.drafting import draft_model
from kvplane.dataplane.drafting.ngram import NgramDrafter
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.threaded import Threaded
from kvplane.dataplane.sampling.grammar import Matcher, Tokens
from kvplane.dataplane.sampling.grammar_trials import compile_grammar
from support.thread_workers import ThreadWorker
from support.tiny_model import FAMILIES, build_tiny_model
from support.world import World, output_of

BLOCK_SIZE = 4
BLOCKS = 40  # for each layer group
LENGTH = 24
PROMPT = [(7 * at * at + 3 * at) % 300 + 4 for at in range(30)]
PATTERN = LLMatcher.grammar_from_regex("([ab][01] ){9}")
FEW_TOKENS = tuple((token, 8.0) for token in (9, 10, 11))  # so that n-grams recur
GREEDY = SamplingParams(temperature=0, logprobs=2)
SEEDED = SamplingParams(0.9, top_p=0.95, seed=1, logprobs=2)
SETTINGS = [
    GREEDY,
    replace(GREEDY, logit_bias=FEW_TOKENS, frequency_penalty=0.1, repetition_penalty=1.1),
    replace(SEEDED, logit_bias=FEW_TOKENS, presence_penalty=0.5, bad_words=((9, 9, 9),)),
    replace(SEEDED, grammar=PATTERN),
    SamplingParams(seed=2),
]
# The model in four bits is often wrong about itself, and often right.
ROUNDED = SpeculativeConfig.of({"model": "it", "quantization": "int4", "num_speculative_tokens": 5})
NGRAM = SpeculativeConfig.of({"method": "ngram", "prompt_lookup_min": 1})
WIDTHS = {"intermediate_size": 128}  # that can be quantised, and then halved


def runner_of(folder, config=ROUNDED, **options):
    return ModelRunner(
        folder,
        draft_folder=folder,
        speculative_config=config,
        block_size=BLOCK_SIZE,
        dtype="float32",
        **options,
    )


@pytest.fixture(autouse=True)
def _long_drafts(monkeypatch):
    monkeypatch.setattr(draft_model, "LEAST_CHANCE", 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **WIDTHS)


@pytest.fixture(scope="module")
def matcher(llama):
    tokenizer = Tokens((llama / "tokenizer.json").read_text(), 320, [0]).load()
    return Matcher(compile_grammar(tokenizer, PATTERN))


def serve(runner, matcher, drafter=None, *, swaps=False, overlaps=False):
    """With a drafter, urgent requests evict the others now and then, and one is aborted."""
    kv_blocks = BLOCKS * len(runner.footprint.windows)
    runner.allocate(kv_blocks)
    runner.warm_up(32, 4, 64)
    runner.draft_model._worker._cache[:, :, :kv_blocks] = math.nan
    world = World(
        model=Threaded(runner) if overlaps else runner,
        block_size=BLOCK_SIZE,
        windows=runner.footprint.windows,
        kv_blocks=kv_blocks,
        swap_blocks=runner.allocate_swap(0.005) if swaps else 0,
        max_num_batched_tokens=32,
        drafter=drafter,
        eager=bool(drafter),
    )
    requests = world.submit_choices(2, PROMPT[:17], LENGTH, sampling=SEEDED)
    for row, how in enumerate(SETTINGS):
        grammar = matcher.copy() if how.grammar else None
        prompt = PROMPT[: 30 - 3 * row]
        requests.append(world.submit(prompt, LENGTH, sampling=how, grammar=grammar))

    def disturb():
        step = len(world.turns)
        if drafter and step % 7 == 4 and step < 30:
            world.submit(PROMPT[step % 5 :], 12, priority=-1, sampling=SEEDED)
        if drafter and step == 7:
            world.live.abort(world.requests[-1].id)

    while world.live.unended:
        if not overlaps:
            disturb()
        world.step(disturb if overlaps else None)
    world.drain()
    logprobs = [
        number
        for request in requests
        for turn in world.turns
        for entry in turn.logprobs.get(request.id, [])
        for number in (entry.logprob, *entry.top_logprobs)
    ]
    return list(map(output_of, requests)), logprobs, world.totals()


def assert_same(runner, matcher, drafter, **how):
    tokens, logprobs, _ = serve(runner, matcher)
    drafted_tokens, drafted_logprobs, totals = serve(runner, matcher, drafter, **how)
    assert drafted_tokens == tokens
    assert drafted_logprobs == pytest.approx(logprobs, abs=1e-3)
    assert totals["accepted_tokens"]
    assert totals["preemptions"]
    return totals


def test_ngram_drafts_under_async_scheduling(llama, matcher):
    totals = assert_same(runner_of(llama), matcher, NgramDrafter(NGRAM), overlaps=True)
    assert totals["rejected"]
    assert totals["asked_ahead"]


def test_a_draft_model_through_prefix_hits_and_swaps(llama, matcher):
    runner = runner_of(llama)
    totals = assert_same(runner, matcher, runner.draft_model, swaps=True)
    assert totals["rejected"]
    assert totals["swaps"]
    assert totals["cached_tokens"]


@pytest.mark.system
@pytest.mark.parametrize("family", ["mistral", "qwen2 with a window"])
def test_sliding_windows(tmp_path, matcher, family):
    runner = runner_of(build_tiny_model(tmp_path, **FAMILIES[family] | WIDTHS))
    assert assert_same(runner, matcher, runner.draft_model)["rejected"]


@pytest.mark.system
def test_a_model_that_drafts_for_itself_is_never_wrong_whatever_befalls_its_blocks(
    tmp_path, matcher
):
    folder = build_tiny_model(tmp_path, **FAMILIES["gemma3 with vision"])
    runner = runner_of(folder, SpeculativeConfig.of({"model": "it", "num_speculative_tokens": 3}))
    totals = assert_same(runner, matcher, runner.draft_model, swaps=True)
    assert totals["rejected"] <= 1, "only the token that completes the grammar may count so"


@pytest.mark.system
def test_a_quantised_model(llama, matcher):
    """The reference does not round activations, which would magnify a last bit's difference."""
    runner = runner_of(llama, quantization="int8", kernels="reference")
    assert_same(runner, matcher, runner.draft_model, overlaps=True)


@pytest.mark.system
def test_two_workers(llama, matcher, monkeypatch):
    options = {"tensor_parallel_size": 2, "kernels": "reference"}
    second = ThreadWorker(monkeypatch, llama, BLOCK_SIZE, dtype="float32", **options)
    runner = runner_of(llama, remotes=[second], **options)
    assert_same(runner, matcher, runner.draft_model)
