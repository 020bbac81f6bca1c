"""A tiny model's logits through the real engine and ledger, beside those of transformers."""

import random

import torch
from transformers import AutoModelForCausalLM

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.tiny_model import WINDOW
from support.world import World, output_of

BLOCK_SIZE, CHUNK, OUTPUT_TOKENS = 4, 17, 20
PROMPTS = [random.Random(n).choices(range(1, 300), k=n) for n in (5 * WINDOW + 1, WINDOW - 3)]


class Recording(ModelRunner):
    def __init__(self, folder, **options):
        super().__init__(folder, **{"device": "cpu", "block_size": BLOCK_SIZE} | options)
        self.seen = []  # each row of logits, with its position
        self.blocks = 4 * self.footprint.blocks(len(PROMPTS[0]) + OUTPUT_TOKENS, CHUNK)
        self.allocate(self.blocks)
        assert self.allocate_swap(self.blocks * self.block_bytes / 2**30) == self.blocks

    def logits(self, batch):
        logits = super().logits(batch)
        rows = zip(batch.starts, batch.lengths, batch.sampling, strict=True)
        positions = [start + length - 1 for start, length, how in rows if how is not None]
        self.seen += zip(positions, logits.to("cpu", copy=True), strict=True)
        return logits


def world_of(runner, **settings):
    runner.seen = []
    limits = {"block_size": runner.footprint.block_size, "max_num_batched_tokens": CHUNK}
    return World(model=runner, kv_blocks=runner.blocks, **limits | settings)


def submit(world, prompt, tokens=OUTPUT_TOKENS, **fields):
    return world.submit(prompt, tokens, sampling=SamplingParams(seed=len(prompt)), **fields)


def batched_in_chunks_and_then_alone_from_the_cache(runner, tokens=OUTPUT_TOKENS):
    world = world_of(runner)
    first, _ = (submit(world, prompt, tokens) for prompt in PROMPTS)
    world.drain()
    follow_up = submit(world, [*first.account.tokens, 7, 8], tokens=3)
    world.drain()
    assert follow_up.cached_tokens >= 5 * WINDOW
    return world


def preempted(runner, swap, after=(1, 7, 14)):
    """A request that is evicted when it has so many tokens of output."""
    swap_blocks = runner.blocks if swap else 0
    world = world_of(runner, max_num_seqs=1, swap_blocks=swap_blocks, prefix_caching=False)
    victim = submit(world, PROMPTS[0], tokens=after[-1] + 3, priority=1)
    for produced in after:
        while len(output_of(victim)) < produced:
            world.step()
        submit(world, PROMPTS[1], tokens=1)
        world.step()
    world.drain()
    assert (victim.preemptions, victim.swaps) == (len(after), len(after) if swap else 0)
    return world


def transformers_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logit_errors(model, world):
    """For each row of logits, its distance from transformers' for the nearest request."""
    texts = {tuple(request.account.tokens) for request in world.requests}
    with torch.no_grad():
        theirs = [model(torch.tensor([text])).logits[0] for text in texts]
    assert len(world.model.seen) == sum(len(output_of(request)) for request in world.requests) > 0
    return torch.tensor(
        [
            min((each[position] - ours).abs().max() for each in theirs if position < len(each))
            for position, ours in world.model.seen
        ]
    )
