"""The kernels that penalise and draw give what the reference gives."""

import random
from array import array
from itertools import product
from typing import NamedTuple

import pytest
import torch

from kvplane.kernels import sampling
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.sampling import NO_TOKEN, Penalty
from support.cuda.emulator import FORWARD, ORDERS, REVERSE, Emulator, KernelFault

VARIANT = Variant(torch.float16)


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


LLAMA = Settings(temperature=0.6, top_p=0.9)
QWEN = Settings(temperature=0.6, top_k=20, top_p=0.95)
USUAL = [
    Settings(temperature=0),
    Settings(),
    LLAMA,
    QWEN,
    Settings(top_k=1),
    Settings(temperature=50, top_k=3),
    Settings(temperature=5, top_k=300),
    Settings(temperature=9, top_p=0.01),
    Settings(temperature=50, top_k=7, top_p=0.5),
    Settings(temperature=2, min_p=0.5),
    Settings(temperature=1.5, top_k=300, top_p=0.6, min_p=0.1),
]
EXTREME = [
    Settings(temperature=5e-324),
    Settings(temperature=1e-30, top_p=0.5),
    Settings(temperature=float("inf"), top_k=2),
    Settings(temperature=1e300, top_k=10**30, top_p=1e-9),
    Settings(top_p=1e-300),
    Settings(top_p=1 - 1e-12),
    Settings(min_p=1),
    Settings(min_p=1e-300, top_k=5),
]
SHAPES = {
    "flat": lambda noise: 0.02 * noise,
    "random weights": lambda noise: noise,
    "peaked": lambda noise: 4 * noise,
    "far apart": lambda noise: 300 * noise,
    "tied": lambda noise: noise.round(),
    "all equal": lambda noise: 0 * noise,
    "neighbouring floats": lambda noise: torch.where(noise > 3, 0, (noise * 3).round() / 2**23 - 1),
    "mostly masked": lambda noise: noise.where(noise > 2.4, -torch.inf),
}


class Case:
    def __init__(self, shape, vocabulary, settings, seeds=1):
        chance = random.Random(vocabulary)
        self.settings = [how._replace(seed=chance.getrandbits(64)) for how in settings * seeds]
        self.positions = [chance.randrange(2**20) for _ in self.settings]
        generator = torch.Generator().manual_seed(vocabulary)
        noise = torch.randn(len(self.settings), vocabulary, generator=generator)
        self.logits = SHAPES[shape](noise)

    def on(self, device):
        logits = self.logits.to(device.where)
        return CudaKernels(device, VARIANT).draw(logits, self.settings, self.positions).tolist()

    def expected(self):
        return sampling.draw(self.logits, self.settings, self.positions).tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_seed_gives_the_references_token(device, shape):
    case = Case(shape, 777, USUAL * 10 + EXTREME * 2)
    assert case.on(device) == case.expected()


@pytest.mark.parametrize("vocabulary", [1, 31, 256, 257, 8451])
def test_draws_from_a_vocabulary_of_any_size(device, vocabulary):
    case = Case("peaked", vocabulary, USUAL)
    case.logits[::2, -1] += 12
    assert case.on(device) == case.expected()


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "vocabulary"), list(product(SHAPES, [128_256, 151_936])))
def test_a_full_batch_gets_the_references_tokens(gpu, shape, vocabulary):
    case = Case(shape, vocabulary, USUAL, seeds=6)
    tokens = case.on(gpu)
    assert tokens == case.on(gpu)
    near_ties = sum(ours != theirs for ours, theirs in zip(tokens, case.expected(), strict=True))
    assert near_ties <= 1


@pytest.mark.parametrize("order", [*ORDERS, 17])
def test_the_order_of_threads_changes_no_token(order):
    for shape in "flat", "tied":
        case = Case(shape, 1500, USUAL, seeds=2)
        assert case.on(Emulator(order)) == case.expected()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_numbers_fails_alone(device, poison):
    case = Case("peaked", 600, USUAL, seeds=2)
    expected = case.expected()
    case.logits[::2, slice(None) if poison < 0 else 599] = poison
    expected[::2] = [NO_TOKEN] * len(USUAL)
    assert case.on(device) == expected


@pytest.mark.parametrize(
    ("shape", "how", "most"),
    [
        ("peaked", Settings(temperature=0), 1.01),
        ("peaked", LLAMA, 2.2),
        ("peaked", QWEN, 2.3),
        ("random weights", LLAMA, 5.1),
        ("flat", LLAMA, 6.1),
        ("flat", QWEN, 3.3),
    ],
    ids=["greedy", "peaked-llama", "peaked-qwen", "random-llama", "flat-llama", "flat-qwen"],
)
def test_a_row_is_read_only_a_few_times(shape, how, most):
    case = Case(shape, 151_936, [how])
    device = Emulator()
    assert case.on(device) == case.expected()
    passes = device.bytes_read["draw"] / case.logits.nbytes
    print(f"{passes:.2f} passes")
    assert 1 <= passes < most


def penalised(penalise, where):
    """Three steps, in which rows change places and one row of the counts changes hands."""
    vocabulary = 2500
    chance = random.Random(0)
    counts = torch.full((3, vocabulary), 77, dtype=torch.int32, device=where)

    def penalty(row, counts_row, prompt, output, repetition, presence=0.0, frequency=0.0):
        tokens = chance.choices([*range(40), *range(2400, vocabulary)], k=prompt + output)
        return Penalty(row, counts_row, array("i", tokens), prompt, repetition, presence, frequency)

    steps = [
        [penalty(0, 2, 700, 0, 1.3), penalty(3, 0, 5, 600, 0.5, 0.25, -0.125)],
        [penalty(1, 0, 0, 1, 1.0, -2.0, 0.5), penalty(2, 2, 0, 0, 100.0)],
        [penalty(0, 0, 3, 2, 0.01, 1.0), penalty(1, 2, 0, 1, 1.3, 0.0, 2.0)],
    ]
    logits = torch.randn(len(steps), 4, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[:, :, :5] = torch.tensor([3e38, -3e38, torch.inf, -torch.inf, torch.nan])
    logits = logits.to(where)
    for step, penalties in zip(logits, steps, strict=True):
        penalise(step, counts, penalties)
    return logits.cpu(), counts.cpu()


def penalises_as_the_reference(device):
    logits, counts = penalised(CudaKernels(device, VARIANT).penalise, device.where)
    right_logits, right_counts = penalised(sampling.penalise, torch.device("cpu"))
    close = torch.allclose(logits, right_logits, rtol=1e-6, atol=1e-6, equal_nan=True)
    return close and counts.equal(right_counts)


def test_penalties_are_the_references(device):
    assert penalises_as_the_reference(device)


@pytest.mark.parametrize("order", [FORWARD, REVERSE])
def test_the_order_of_threads_changes_no_penalty(order):
    assert penalises_as_the_reference(Emulator(order))


def test_a_token_outside_the_vocabulary_never_reaches_the_kernel():
    counts = torch.zeros(1, 8, dtype=torch.int32)
    penalty = Penalty(0, 0, array("i", [8]), 1, repetition=2.0, presence=0.0, frequency=0.0)
    with pytest.raises(AssertionError, match="outside the vocabulary"):
        CudaKernels(Emulator(), VARIANT).penalise(torch.zeros(1, 8), counts, [penalty])


FAULTS = {
    "ties count towards top-p": ("double(total - tied)", "double(total)"),
    "a sum loses its carry": ("atomicAdd(&high, 1u);", ";"),
    "no barrier before the scan": ("__syncthreads();  // the histogram is whole", ""),
}


@pytest.mark.system
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_changes_tokens(fault):
    def plant(text):
        assert text.count(FAULTS[fault][0]) == 1
        return text.replace(*FAULTS[fault])

    case = Case("tied", 777, USUAL, seeds=10)
    try:
        tokens = case.on(Emulator(edit=plant))
    except KernelFault:
        tokens = None
    assert tokens != case.expected()
