"""Tiny real models go on from KV that another engine has computed."""

import random

import pytest

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.thread_workers import ThreadWorker
from support.transfers import Transfer, node
from support.world import output_of

PROMPT = random.Random(0).choices(range(10, 300), k=70)
SAMPLING = SamplingParams(seed=1, temperature=1.0, logprobs=0)


def engine_of(folder, monkeypatch, tensor_parallel_size=1, **options):
    options |= {"device": "cpu", "kernels": "cpu", "tensor_parallel_size": tensor_parallel_size}
    remotes = []
    if tensor_parallel_size > 1:
        options["kernels"] = "reference"
        remotes = [ThreadWorker(monkeypatch, folder, 16, **options)]
    runner = ModelRunner(folder, remotes=remotes, **options)
    kv_blocks = 3 * runner.footprint.blocks(128, 128)
    runner.allocate(kv_blocks)
    sizes = {"kv_blocks": kv_blocks, "max_num_batched_tokens": 128, "longest": 128}
    return lambda: node(model=runner, prefix_caching=False, **sizes)


def logprobs_of(world):
    return [each.logprob for turn in world.turns for each in turn.logprobs.get("moving", ())]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"tensor_parallel_size": 2}),
        ("qwen2 with a window", {}),
        ("qwen3.5", {}),
        ("qwen3.5 moe with vision", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        ("qwen2 with a window", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        ("llama", {"model_impl": "transformers"}),
    ],
)
def test_a_request_keeps_its_tokens_across_a_move(family_model, monkeypatch, family, options):
    """One runner plays each node in turn, and is overwritten between them."""
    new_node = engine_of(family_model(family), monkeypatch, **options)
    alone = new_node()
    expected = alone.submit(PROMPT, 16, id="moving", sampling=SAMPLING)
    alone.drain()

    source, target = new_node(), new_node()
    transfer = Transfer(source.submit(PROMPT, 16, id="moving", sampling=SAMPLING), source, target)
    source.step()
    pieces = []
    while not (pieces and pieces[-1].seal):
        pieces.append(transfer.read())
        transfer.first_place = pieces[-1].places[-1] + 1
        source.step()
    blocks = list(range(target.ledger.kv_blocks))
    nonsense = [b"\x3c" * size * len(blocks) for size in target.model.shard_bytes]
    target.model.write_blocks(blocks, nonsense)
    for piece in pieces:
        transfer.write(piece)
    moved = transfer.switch()
    target.drain()

    assert len(pieces) > 1
    assert moved.brought_tokens > len(PROMPT)
    assert moved.cached_tokens == len(PROMPT) - 1
    assert output_of(moved) == output_of(expected)
    ours = logprobs_of(source) + logprobs_of(target)
    assert ours == pytest.approx(logprobs_of(alone), abs=1e-3)
