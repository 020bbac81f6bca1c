"""With an FP8 cache, the tokens are those of transformers when it rounds its keys and values."""

import random

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, DynamicCache

from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.options import ModelOptions, with_kv_cache
from support.tiny_model import build_tiny_llama
from support.world import World, output_of

BLOCK_SIZE = 8
OUTPUT_TOKENS = 12
NEAR_TIE = 0.01
GREEDY = SamplingParams(temperature=0)
PROMPTS = [random.Random(n).choices(range(4, 320), k=n) for n in (1, 9, 17, 40)]


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *rest, **named):
        rounded = (x.to(torch.float8_e4m3fn).float() for x in (keys, values))
        return super().update(*rounded, *rest, **named)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["cpu", "reference"])
def runner(request, folder):
    runner = ModelRunner(
        folder, kv_cache_dtype="fp8", device="cpu", kernels=request.param, block_size=BLOCK_SIZE
    )
    runner.allocate(32)
    assert runner.allocate_swap(0.001) >= 32
    return runner


@pytest.fixture(scope="module")
def shortfall(folder):
    """How far transformers' logit for any output token of some requests is below its best."""
    model = AutoModelForCausalLM.from_pretrained(folder)

    @torch.inference_mode()
    def measure(requests, cache=Fp8Cache):
        worst = 0.0
        for prompt, request in zip(PROMPTS, requests, strict=True):
            output = list(output_of(request))
            assert len(output) == OUTPUT_TOKENS
            # By position, since releases of transformers differ in the cache's keyword.
            logits = model(torch.tensor([prompt + output]), None, None, cache()).logits
            logits = logits[0, len(prompt) - 1 : -1]
            worst = max(worst, (logits.amax(1) - logits[range(len(output)), output]).max())
        return worst

    return measure


def world_with(runner, **settings):
    roomy = {"kv_blocks": 32, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    return World(model=runner, block_size=BLOCK_SIZE, **roomy | settings)


def run(world):
    requests = [world.submit(prompt, OUTPUT_TOKENS, sampling=GREEDY) for prompt in PROMPTS]
    world.drain()
    return requests


def test_batched_and_then_with_cache_hits(runner, shortfall):
    world = world_with(runner)
    first = run(world)
    again = run(world)
    assert [request.cached_tokens for request in again] == [0, 8, 16, 32]
    assert max(shortfall(first), shortfall(again)) < NEAR_TIE
    assert shortfall(first, cache=DynamicCache) > NEAR_TIE  # so the rounding does show


def test_in_chunks(runner, shortfall):
    world = world_with(runner, max_num_batched_tokens=13, long_prefill_token_threshold=5)
    assert shortfall(run(world)) < NEAR_TIE


@pytest.mark.parametrize("swap_blocks", [0, 32], ids=["recomputed", "swapped"])
def test_eviction_at_every_position(runner, shortfall, swap_blocks):
    world = world_with(runner, max_num_seqs=1, swap_blocks=swap_blocks, prefix_caching=False)
    victims = []
    for prompt in PROMPTS:
        victims.append(victim := world.submit(prompt, OUTPUT_TOKENS, sampling=GREEDY, priority=1))
        while world.step() and not victim.outcome:
            world.submit(PROMPTS[1], 1)  # it takes the slot, and writes over the victim's blocks
            world.step()
        assert victim.preemptions == OUTPUT_TOKENS - 1
        assert victim.swaps == (victim.preemptions if swap_blocks else 0)
    assert shortfall(victims) < NEAR_TIE


def test_the_same_bytes_hold_twice_the_blocks(folder):
    def blocks(kv_cache_dtype):
        options = {"dtype": "bfloat16", "kernels": "reference", "kv_cache_memory_bytes": 2**20}
        runner = ModelRunner(folder, kv_cache_dtype=kv_cache_dtype, **options)
        return runner.blocks_in_free_memory(16, 1), runner.allocate_swap(2**-10)

    assert (blocks("auto"), blocks("fp8_e4m3")) == ((256, 256), (512, 512))


@pytest.mark.parametrize(
    ("asked", "scales"), [("auto", (3.0, 4.0)), ("fp8", (3.0, 4.0)), ("float32", (1.0, 1.0))]
)
def test_a_checkpoint_made_for_fp8_gets_it_unless_told_otherwise(folder, asked, scales):
    made = replace(read_config(folder), fp8_kv=True, kv_scales=((1.0, 2.0), (3.0, 4.0)))
    config = with_kv_cache(made, ModelOptions(kv_cache_dtype=asked))
    assert config.fp8_kv == (asked != "float32")
    assert config.cache_scales(1) == scales


def test_a_cache_of_another_width_than_the_model_is_refused(folder):
    with pytest.raises(SettingsError, match=r"is float16, but the model runs in float32"):
        ModelRunner(folder, kv_cache_dtype="float16")
