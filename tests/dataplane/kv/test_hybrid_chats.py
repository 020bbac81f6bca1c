"""Chats with tiny hybrids, through the real engine and model."""

import random

import pytest

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.world import World, output_of

PROMPT = random.Random(0).choices(range(10, 300), k=273)
SENT_BACK = PROMPT[:-2]  # a template drops the tokens that open a thought, and they end a block
QUESTION = [4, 5, 6, 7, 8, 9]


@pytest.fixture(scope="module", params=["qwen3.5", "granite hybrid without experts"])
def runner(family_model, request):
    runner = ModelRunner(family_model(request.param), device="cpu", kernels="cpu")
    runner.kv_blocks = runner.blocks_in_free_memory(128, max_num_seqs=2)
    runner.allocate(runner.kv_blocks)
    return runner


def world_of(runner, **settings):
    sizes = {"kv_blocks": runner.kv_blocks, "max_num_batched_tokens": 128}
    return World(model=runner, block_size=16, **sizes | settings)


def ask(world, prompt, tokens, **sampling):
    """The request, and the logprobs of its answer, which show a wrong state sooner than tokens."""
    request = world.submit(prompt, tokens, sampling=SamplingParams(seed=1, logprobs=0, **sampling))
    world.drain()
    chosen = [each.logprob for turn in world.turns for each in turn.logprobs.get(request.id, ())]
    assert len(chosen) == tokens
    return request, chosen


@pytest.mark.parametrize(("keeps_the_thought", "hit"), [(True, 288), (False, 256)])
def test_the_second_turn_of_300_tokens_hits_and_gives_the_same(runner, keeps_the_thought, hit):
    world = world_of(runner)
    first = ask(world, PROMPT, 27)[0].tokens.tolist()
    history = first if keeps_the_thought else SENT_BACK + first[-10:]
    cached, ours = ask(world, history + QUESTION, 12)
    plain, expected = ask(world_of(runner, prefix_caching=False), history + QUESTION, 12)
    assert len(first) == 300
    assert cached.cached_tokens == hit >= 0.8 * len(first)
    assert output_of(cached) == output_of(plain)
    assert ours == pytest.approx(expected, abs=1e-4)


def test_a_prompt_that_is_cut_into_passes_for_its_logprobs_leaves_its_checkpoint(runner):
    world = world_of(runner, max_num_batched_tokens=512)
    first, expected = ask(world, PROMPT, 20, prompt_logprobs=1)
    again, ours = ask(world, PROMPT, 20)
    assert again.cached_tokens == 256
    assert output_of(again) == output_of(first)
    assert ours == pytest.approx(expected, abs=1e-4)
