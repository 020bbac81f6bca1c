"""What a step costs that verifies a draft, beside a decode. See docs/kernels.md.

    python benchmarks/verifying.py MODEL [--dtype float32]

A step is one request's chunk with the logits of all its tokens, on a context of random KV.
"""

import argparse
import random
import time
from statistics import median

import torch
from tables import spread, table

from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.interface import Batch
from kvplane.dataplane.runner.model_runner import ModelRunner

TOKENS = (1, 2, 3, 4, 5, 6, 8, 12, 17)
CONTEXTS = (200, 1500)
BLOCK_SIZE = 16


def fill_pool(runner: ModelRunner, blocks: list[int]) -> None:
    """Untouched pages would all be one page of zeros, which stays in the processor's cache."""
    runner.allocate(len(blocks))
    noise = torch.randn(runner.block_bytes // 2).bfloat16()  # finite in any dtype of 16 bits or 32
    for block in blocks:
        runner.write_blocks([block], [noise.view(torch.uint8).numpy().tobytes()])


def step_ms(runner: ModelRunner, blocks: list[int], context: int, tokens: int) -> float:
    batch = Batch(scored=list(range(tokens)))
    batch.add(list(range(100, 100 + tokens)), context, blocks, sampling=None)
    began = time.perf_counter()
    runner.logits(batch)
    return (time.perf_counter() - began) * 1e3


def one_round(runner: ModelRunner, blocks: list[int], context: int) -> list[float]:
    """By `TOKENS`. They run in a random order, since a step may slow the one after it."""
    shuffled = random.sample(TOKENS, len(TOKENS))
    taken = {tokens: step_ms(runner, blocks, context, tokens) for tokens in shuffled}
    return [taken[tokens] for tokens in TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    folder = fetch_model(args.model).folder
    runner = ModelRunner(folder, block_size=BLOCK_SIZE, device="cpu", dtype=args.dtype)
    blocks = list(range(runner.footprint.blocks(max(CONTEXTS) + max(TOKENS), max(CONTEXTS))))
    fill_pool(runner, blocks)
    step_ms(runner, blocks, min(CONTEXTS), max(TOKENS))  # which sizes the buffers
    rows = []
    for context in CONTEXTS:
        rounds = [one_round(runner, blocks, context) for _ in range(args.rounds)]
        ratios = [[taken / times[0] for taken in times[1:]] for times in rounds]
        decode = f"{median(times[0] for times in rounds):.1f}"
        rows.append([f"{context:,}", decode, *(spread(r, 2) for r in zip(*ratios, strict=True))])
    print(runner.description)
    print(table(["Context", "Decode, ms", *(f"{n} tokens" for n in TOKENS[1:])], rows))


if __name__ == "__main__":
    main()
