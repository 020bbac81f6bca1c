"""How well the step cost predicts small steps of a real mixture of experts.

It times decodes of up to 64 requests and some prefills, in one process and with real text, since
routing depends on it. Each round's steps are then predicted by a fit to the other rounds.
"""

import sys
import time
from pathlib import Path
from statistics import fmean, median

from tokenizers import Tokenizer

from kvplane.contract.cost import DENSE, Work
from kvplane.dataplane.engine.cost_meter import Sample, fit_step_cost
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch
from kvplane.dataplane.runner.model_runner import ModelRunner

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[2] / "LICENSE"
BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
CHUNKS = (8, 32, 128, 512)
ROUNDS = 8
PROMPT = 16
BLOCK_SIZE = 128
GREEDY = SamplingParams(temperature=0)


def run(runner: ModelRunner, batch: Batch) -> tuple[list[int], Sample]:
    began_ns = time.perf_counter_ns()
    runner.forward(batch)
    runner.sample(batch)
    tokens = runner.collect().tokens
    work = Work.of(batch.starts, batch.lengths, len(tokens))
    return tokens, (work, time.perf_counter_ns() - began_ns)


def measure(runner: ModelRunner, text: list[int]) -> list[list[Sample]]:
    """A request has one block, and the prefills share those that follow."""
    requests = max(BATCHES)
    table = range(requests, requests + max(CHUNKS) // BLOCK_SIZE)
    runner.allocate(table.stop)
    prompts = Batch()
    for row in range(requests):
        prompts.add(text[row * len(text) // requests :][:PROMPT], 0, [row], GREEDY)
    lasts, _ = run(runner, prompts)
    starts = [PROMPT] * requests
    turn = 0
    rounds: list[list[Sample]] = [[] for _ in range(ROUNDS)]
    for samples in rounds:
        for size in BATCHES:
            rows = [row % requests for row in range(turn, turn + size)]
            turn += size
            batch = Batch()
            for row in rows:
                batch.add([lasts[row]], starts[row], [row], GREEDY)
            tokens, sample = run(runner, batch)
            samples.append(sample)
            for row, token in zip(rows, tokens, strict=True):
                lasts[row] = token
                starts[row] += 1
        for size in CHUNKS:
            batch = Batch()
            batch.add(text[turn:][:size], 0, table, GREEDY)
            samples.append(run(runner, batch)[1])
    return rounds


def errors(rounds: list[list[Sample]], expert_permille: int) -> list[list[float]]:
    """By round and step."""
    found = []
    for own in rounds:
        others = [sample for samples in rounds if samples is not own for sample in samples]
        cost = fit_step_cost(others, expert_permille)
        found.append([cost.step_ns(work) / took_ns - 1 for work, took_ns in own])
    return found


def main() -> None:
    folder = fetch_model(sys.argv[1] if sys.argv[1:] else MODEL).folder
    runner = ModelRunner(folder, block_size=BLOCK_SIZE, device="cpu")
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text()).ids
    rounds = measure(runner, text)
    fits = [errors(rounds, permille) for permille in (DENSE, runner.expert_permille)]
    print(f"{runner.description}\n\ntokens  rows  median ms  error as dense  with experts")
    for index, (work, _) in enumerate(rounds[0]):
        took_ms = median(samples[index][1] for samples in rounds) / 1e6
        dense, sparse = (median(by_step[index] for by_step in fit) for fit in fits)
        print(f"{work.tokens:6}{work.samples:6}{took_ms:11.1f}{dense:+16.0%}{sparse:+14.0%}")
    for name, fit in zip(("as dense", "with experts"), fits, strict=True):
        medians = [median(by_round) for by_round in zip(*fit, strict=True)][: len(BATCHES)]
        print(f"Decodes {name} are off by {fmean(map(abs, medians)):.0%} on average")


if __name__ == "__main__":
    main()
