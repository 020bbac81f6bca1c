"""The real model in float32: however the engine runs a prompt, its tokens are transformers'."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.world import World, output_of

BLOCK_SIZE, OUTPUT_TOKENS, NEAR_TIE = 8, 16, 1e-4
LENGTHS = [1, 5, 8, 15, 17, 33, 48, 70]
TEXT = (
    "The harbour master kept a ledger of every ship that came in, and of every ship that was "
    "turned away. When the berths were full, the smallest boats waited outside the wall, and "
    "the captains would row ashore to ask him why. He always had an answer, with the numbers "
    "written down beside it, and so they seldom argued for long. One winter a storm drove "
    "eleven ships toward the coast at once, and he had room for only seven of them. He opened "
    "the ledger, sharpened his pencil, and began to work out which ones could not wait."
)
GREEDY, SEEDED = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.9, top_k=50, top_p=0.95, seed=7),
)


@pytest.fixture(scope="module")
def prompts(real_model):
    tokens = AutoTokenizer.from_pretrained(real_model).encode(TEXT)
    prompts = [tokens[3 * index :][:length] for index, length in enumerate(LENGTHS)]
    assert [len(prompt) for prompt in prompts] == LENGTHS
    return prompts


@pytest.fixture(scope="module")
def expected(real_model, prompts):
    """For each prompt, transformers' greedy tokens and the gap between each one's two best."""
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    width = max(LENGTHS)
    result = model.generate(
        torch.tensor([[0] * (width - len(p)) + p for p in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
        do_sample=False,
        max_new_tokens=OUTPUT_TOKENS,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.stack(result.logits, dim=1).topk(2).values
    gaps = best[..., 0] - best[..., 1]
    return list(zip(result.sequences[:, width:].tolist(), gaps.tolist(), strict=True))


@pytest.fixture(scope="module")
def executor(real_model):
    executor = ModelRunner(real_model, dtype="float32", kernels="cpu", block_size=BLOCK_SIZE)
    executor.allocate(64)
    assert executor.allocate_swap(0.05) >= 32
    return executor


def world_with(executor, **settings):
    roomy = {"kv_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    return World(model=executor, block_size=BLOCK_SIZE, **roomy | settings)


def run(world, prompts, sampling=GREEDY):
    requests = [world.submit(prompt, OUTPUT_TOKENS, sampling=sampling) for prompt in prompts]
    world.drain()
    return requests


def assert_same(requests, expected):
    for request, (tokens, gaps) in zip(requests, expected, strict=True):
        for ours, theirs, gap in zip(output_of(request), tokens, gaps, strict=True):
            if ours != theirs:
                assert gap < NEAR_TIE
                break


def test_alone(executor, prompts, expected):
    assert_same(run(world_with(executor, max_num_seqs=1), prompts), expected)


def test_batched_and_then_with_cache_hits(executor, prompts, expected):
    world = world_with(executor)
    assert_same(run(world, prompts), expected)
    assert len(world.turns[0].yielded) == len(prompts)
    again = run(world, prompts)
    assert [r.cached_tokens for r in again] == [(n - 1) // BLOCK_SIZE * BLOCK_SIZE for n in LENGTHS]
    assert_same(again, expected)


def test_in_chunks(executor, prompts, expected):
    world = world_with(executor, max_num_batched_tokens=13, long_prefill_token_threshold=5)
    assert_same(run(world, prompts), expected)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_in_a_pool_so_small_that_requests_are_preempted(
    executor, prompts, expected, prefix_caching
):
    world = world_with(
        executor, kv_blocks=11, prefix_caching=prefix_caching, scheduler_reserve_full_isl=False
    )
    requests = run(world, prompts)
    assert sum(request.preemptions for request in requests) >= 2
    assert sum(request.recomputed_tokens for request in requests) > 0
    assert_same(requests, expected)


def test_on_the_reference_kernels(real_model, prompts, expected):
    executor = ModelRunner(real_model, dtype="float32", kernels="reference", block_size=8)
    executor.allocate(64)
    assert_same(run(world_with(executor, max_num_batched_tokens=64), prompts[3:6]), expected[3:6])


@pytest.mark.parametrize("swap_blocks", [0, 32], ids=["recomputed", "swapped"])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_eviction_at_every_position_changes_no_token(executor, prompts, sampling, swap_blocks):
    [calm] = run(world_with(executor), prompts[1:2], sampling)
    world = world_with(executor, max_num_seqs=1, swap_blocks=swap_blocks, prefix_caching=False)
    victim = world.submit(prompts[1], OUTPUT_TOKENS, sampling=sampling, priority=1)
    while world.step() and not victim.outcome:
        world.submit(prompts[0], 1)  # it takes the slot, and writes over the victim's blocks
        world.step()
    assert victim.preemptions == OUTPUT_TOKENS - 1
    assert victim.swaps == (victim.preemptions if swap_blocks else 0)
    assert (victim.recomputed_tokens == 0) == bool(swap_blocks)
    assert output_of(victim) == output_of(calm)
