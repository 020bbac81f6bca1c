"""Sampling takes other branches off the CPU. They must draw the same tokens, without waiting."""

from array import array
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, SamplerState
from kvplane.dataplane.sampling.sampler import Sampler
from support.cuda.steps import never_waiting

VOCABULARY = 151_936
EVERY_EIGHTH = SimpleNamespace(allowed=lambda: b"\x01" * (VOCABULARY // 8))
SETTINGS = [
    {"temperature": 0},
    {},
    {"top_k": 20, "top_p": 0.8, "temperature": 0.7},
    {"top_k": 50},
    {"top_p": 0.5, "temperature": 1.5},
    {"min_p": 0.05, "logprobs": 5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((7, 4.0),)},
    {"min_tokens": 9, "logit_bias": ((3, 100.0),)},
    {"grammar": "every eighth", "top_p": 0.9},
]
ROWS = 3 * len(SETTINGS)


class OffTheCpu(torch.Tensor):
    is_cpu = False


@pytest.fixture(scope="module")
def logits():
    logits = 4 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[2, 5] = torch.nan
    return logits


def submitted(logits):
    sampling = [SamplingParams(seed=row, **SETTINGS[row % len(SETTINGS)]) for row in range(ROWS)]
    batch, sampler = Batch([9] * ROWS, [2] * ROWS, [1] * ROWS, [[0]] * ROWS, sampling), Sampler()
    for row, how in enumerate(sampling):
        grammar, tokens = EVERY_EIGHTH if how.grammar else None, array("i", [7, 8, 9])
        batch.states[row] = SamplerState(how, tokens, 2, frozenset([3]), grammar, Counter([9]))
    return sampler.draw(logits.clone(), batch)


def test_tokens_and_logprobs_are_those_of_the_cpu(device, logits):
    moved = logits.to(device.where) if device.where.type == "cuda" else OffTheCpu(logits)
    output, on_cpu = submitted(moved).wait(), submitted(logits).wait()
    assert output.tokens == on_cpu.tokens
    assert output.failed == [2]
    ours, theirs = output.logprobs[4], on_cpu.logprobs[4]
    assert ours.top_ids == theirs.top_ids
    assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-3)


@pytest.mark.gpu
def test_submitting_does_not_wait_for_the_gpu(gpu, logits):
    moved = logits.to(gpu.where)
    with never_waiting():
        draws = submitted(moved)
    assert len(draws.wait().counts) == ROWS
