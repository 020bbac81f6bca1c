"""Tiny models that read images, through the real engine, ledger and policy."""

import functools

import pytest
import torch

from kvplane.dataplane.drafting.ngram import NgramDrafter
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.engine.landing import NOT_ENCODED
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.recorded_logits import BLOCK_SIZE
from support.seeing import Prompt, Seeing, largest_error, prompt_of, submit, transformers_model
from support.tiny_model import SEEING
from support.world import output_of

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def loaded(seeing_model):
    @functools.cache
    def load(name):
        return Seeing(seeing_model(name), kernels="cpu"), transformers_model(seeing_model(name))

    return load


@pytest.mark.parametrize("name", SEEING)
def test_batched_in_chunks_and_then_from_the_cache(name, loaded):
    runner, model = loaded(name)
    world = runner.world()
    several = prompt_of(name, [1, 2, 3])
    first = submit(world, several, tokens=5)
    submit(world, prompt_of(name, [4], text=3), tokens=5)
    world.drain()
    follow_up = submit(world, Prompt([*first.account.tokens, 7, 8], several.spans), tokens=2)
    world.drain()
    assert follow_up.cached_tokens > several.spans[-1].start
    assert len(runner.encoded) == 4
    assert largest_error(model, world) < TOLERANCE


def test_images_stay_apart_with_fp8_kv(seeing_model):
    runner = Seeing(seeing_model("gemma3"), kernels="cpu", kv_cache_dtype="fp8")
    outputs = []
    for image in (1, 2, 1):
        world = runner.world()
        request = submit(world, prompt_of("gemma3", [image]), tokens=12)
        world.drain()
        outputs.append(output_of(request))
    assert outputs[0] == outputs[2] != outputs[1]


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "gemma4 moe", "qwen3.5"])
def test_after_preemption_with_steps_that_overlap(name, loaded):
    runner, model = loaded(name)
    world = runner.world(max_num_seqs=1, prefix_caching=False)
    victim = submit(world, prompt_of(name, [1, 2]), tokens=8, priority=1)
    while not output_of(victim):
        world.step(meanwhile=lambda: None)
    submit(world, prompt_of(name, [3]), tokens=2)
    while world.live.unended:
        world.step(meanwhile=lambda: None)
    world.drain()
    assert victim.preemptions == 1
    assert world.totals()["overlapped"]
    assert len(runner.encoded) == 3, "the victim's embeddings outlast its eviction"
    assert largest_error(model, world) < TOLERANCE


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3.5"])
def test_two_images_of_one_size_share_no_block_and_one_is_encoded_once(name, loaded):
    runner, model = loaded(name)
    world = runner.world()
    one, other = (prompt_of(name, [picture], text=BLOCK_SIZE) for picture in (1, 2))
    assert one.tokens == other.tokens

    def cached_tokens(prompt):
        request = submit(world, prompt, tokens=2)
        world.drain()
        return request.cached_tokens

    assert cached_tokens(one) == 0
    assert cached_tokens(other) <= one.spans[0].start
    assert cached_tokens(one) > one.spans[0].start
    assert cached_tokens(prompt_of(name, [1], text=9)) == 0
    assert runner.encoded == [one.spans[0].digest, other.spans[0].digest]
    assert largest_error(model, world) < TOLERANCE


def test_a_cache_hit_may_end_inside_a_span_whose_tokens_see_each_other(loaded):
    runner, model = loaded("gemma3")
    world = runner.world()
    one = prompt_of("gemma3", [1])
    [span] = one.spans
    submit(world, one, tokens=1)
    world.drain()
    other = submit(world, Prompt([*one.tokens[: span.end], 5, 6], one.spans), tokens=2)
    world.drain()
    assert span.start < other.cached_tokens < span.end
    assert largest_error(model, world) < TOLERANCE


def test_a_bad_image_fails_its_request_each_time_and_no_other(loaded):
    runner, _ = loaded("qwen3.5")
    world = runner.world()
    bad = prompt_of("qwen3.5", [1])
    bad.spans[0].inputs.clear()
    for picture in (2, 3):
        failed = submit(world, bad, tokens=3)
        served = submit(world, prompt_of("qwen3.5", [picture]), tokens=3)
        world.drain()
        assert failed.outcome is Outcome.ERROR
        assert served.outcome is Outcome.LENGTH


@pytest.mark.parametrize("meanwhile", [None, lambda: None], ids=["in turn", "overlapping"])
def test_a_tower_that_runs_out_of_memory_fails_one_request_at_once_and_leaves_nothing_behind(
    meanwhile, loaded
):
    runner, model = loaded("qwen3.5")
    world = runner.world(max_num_batched_tokens=64)
    small = prompt_of("qwen3.5", [1], text=1)
    large = prompt_of("qwen3.5", [2, 3], text=1)
    large.tokens += [5] * 200  # Its logits are steps away.
    unlucky = torch.from_numpy(large.spans[0].inputs["pixel_values"].numpy())

    def run_out(_tower, arguments):
        if any(torch.equal(span["pixel_values"], unlucky) for span in arguments[0]):
            raise torch.OutOfMemoryError

    served = submit(world, small, tokens=2)
    failed = submit(world, large, tokens=2)
    with runner._worker.encoder._tower.register_forward_pre_hook(run_out):
        while failed.outcome is None:
            world.step(meanwhile=meanwhile)
    assert failed.detail == NOT_ENCODED
    assert max(runner.chunk_ends) < len(large.tokens)
    again = submit(world, large, tokens=2)
    world.drain()
    assert served.outcome is again.outcome is Outcome.LENGTH
    assert largest_error(model, world) < TOLERANCE


def test_drafts_change_no_token_of_an_answer_about_images(loaded, monkeypatch):
    monkeypatch.setattr(Seeing, "logits", ModelRunner.logits)  # It cannot record a draft's.
    runner, _ = loaded("gemma3")
    drafter = NgramDrafter(
        SpeculativeConfig(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    )
    outputs = []
    for settings in ({}, {"drafter": drafter, "eager": True}):
        world = runner.world(**settings)
        request = submit(world, prompt_of("gemma3", [1, 2], text=40), tokens=40)
        world.drain()
        outputs.append(output_of(request))
    assert request.drafted_tokens
    assert outputs[0] == outputs[1]
