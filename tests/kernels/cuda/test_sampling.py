"""The sampler gives the same on every back end, and keeps its penalties' counts on the device."""

import random
from array import array
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, SamplerState
from kvplane.dataplane.sampling.sampler import Sampler
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.reference.backend import ReferenceKernels
from support.cuda.emulator import Emulator
from support.cuda.steps import never_waiting

VARIANT = Variant(torch.float16)
CPU = torch.device("cpu")
VOCABULARY = 3000
EVERY_EIGHTH = SimpleNamespace(allowed=lambda: b"\x01" * (VOCABULARY // 8))
SETTINGS = [
    {"temperature": 0},
    {},
    {"top_k": 20, "top_p": 0.8, "temperature": 0.7},
    {"top_k": 50},
    {"top_p": 0.5, "temperature": 1.5},
    {"min_p": 0.05, "logprobs": 5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((9, 16.0),)},
    {"min_tokens": 9, "logit_bias": ((3, 100.0),)},
    {"grammar": "every eighth", "top_p": 0.9},
]
ROWS = 3 * len(SETTINGS)
PENALISED = SamplingParams(
    temperature=0, repetition_penalty=1.5, presence_penalty=0.25, frequency_penalty=0.5
)


def state_of(how, prompt, output=()):
    return SamplerState(
        sampling=how,
        tokens=array("i", [*prompt, *output]),
        prompt_tokens=len(prompt),
        stop_token_ids=frozenset([3]),
        grammar=EVERY_EIGHTH if how.grammar else None,
    )


def decodes(states):
    batch = Batch(states=dict(enumerate(states)))
    for state in states:
        batch.add([state.tokens[-1]], len(state.tokens) - 1, [0], state.sampling)
    return batch


def every_setting():
    logits = 4 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[2, 5] = torch.nan
    settings = [SamplingParams(seed=row, **SETTINGS[row % len(SETTINGS)]) for row in range(ROWS)]
    return logits, decodes([state_of(how, [7, 8], [9]) for how in settings])


@pytest.mark.parametrize("back_end", ["cuda", "reference"])
def test_tokens_and_logprobs_are_those_of_the_cpu(device, back_end, monkeypatch):
    logits, batch = every_setting()
    kernels = CudaKernels(device, VARIANT) if back_end == "cuda" else ReferenceKernels(device.where)
    moved = logits.to(device.where, copy=True)
    on_cpu = Sampler(ReferenceKernels(CPU), VOCABULARY).draw(logits, batch).wait()
    if back_end == "reference":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # as on a GPU
    output = Sampler(kernels, VOCABULARY).draw(moved, batch).wait()
    assert output.tokens == on_cpu.tokens
    assert output.failed == [2]
    assert output.logprobs[4].top_ids == on_cpu.logprobs[4].top_ids
    assert output.logprobs[4].top_logprobs == pytest.approx(
        on_cpu.logprobs[4].top_logprobs, abs=1e-3
    )


def test_drawing_does_not_wait_for_the_device(device):
    logits, batch = every_setting()
    moved = logits.to(device.where)
    sampler = Sampler(CudaKernels(device, VARIANT), VOCABULARY)
    with never_waiting(device):
        draws = sampler.draw(moved, batch)
    assert len(draws.wait().counts) == ROWS


def test_a_draft_is_penalised_token_by_token_and_leaves_no_counts(device):
    how = SamplingParams(temperature=0, frequency_penalty=1.0, logit_bias=((5, 2.5),), logprobs=0)
    state = state_of(how, [7, 8])
    batch = Batch(states={0: state}, drafts={0: 5})
    batch.add([8, *[5] * 5], 1, [0], how)
    logits = torch.zeros(6, VOCABULARY)
    logits[:, 6] = 0.1
    sampler = Sampler(CudaKernels(device, VARIANT), VOCABULARY)
    for _ in range(2):
        moved = logits.to(device.where, copy=True)
        with never_waiting(device):
            draws = sampler.draw(moved, batch)
        assert draws.wait().tokens == [5, 5, 5, 6]


def by_definition(logits, state):
    how = state.sampling
    logits = logits.tolist()
    for token in set(state.tokens):
        logits[token] *= how.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, times in Counter(state.tokens[state.prompt_tokens :]).items():
        logits[token] -= how.presence_penalty + how.frequency_penalty * times
    return logits


@pytest.mark.parametrize("back_end", ["cuda", "reference"])
def test_penalties_hold_while_more_requests_than_rows_come_wait_and_go(device, back_end):
    kernels = CudaKernels(device, VARIANT) if back_end == "cuda" else ReferenceKernels(device.where)
    chance = random.Random(0)
    sampler = Sampler(kernels, 40)
    sampler.reserve(3)
    table = sampler._processor.counts.table
    live = []
    for step in range(60):
        while len(live) < 6:
            live.append(state_of(PENALISED, chance.choices(range(40), k=chance.randint(1, 9))))
        running = chance.sample(live, chance.randint(1, 3))
        logits = torch.randn(len(running), 40, generator=torch.Generator().manual_seed(step))
        changed = logits.to(device.where, copy=True)
        tokens = sampler.draw(changed, decodes(running)).wait().tokens
        for state, before, after, token in zip(running, logits, changed, tokens, strict=True):
            assert after.tolist() == pytest.approx(by_definition(before, state), abs=1e-5)
            state.tokens.append(token)
        if step % 5 == 0:
            live.remove(running[0])
    assert sampler._processor.counts.table is table, "it outgrew what was reserved"


class CountsCopies(Emulator):
    copied = 0

    def staging(self, count, dtype=torch.int32):
        self.copied += count * dtype.itemsize
        return super().staging(count, dtype)


def test_a_step_copies_no_more_for_long_requests_than_for_short_ones():
    def bytes_in_later_steps(length):
        device = CountsCopies()
        sampler = Sampler(CudaKernels(device, VARIANT), VOCABULARY)
        sampler.reserve(3)
        states = [state_of(PENALISED, range(length), range(length)) for _ in range(3)]
        sampler.draw(torch.zeros(3, VOCABULARY), decodes(states)).wait()
        device.copied = 0
        for running in states[:1], states[1:], states[::-1]:  # Waiting costs no request its row.
            for state in running:
                state.tokens.append(5)
            sampler.draw(torch.zeros(len(running), VOCABULARY), decodes(running)).wait()
        return device.copied

    assert bytes_in_later_steps(VOCABULARY) == bytes_in_later_steps(1) <= 6 * 100
