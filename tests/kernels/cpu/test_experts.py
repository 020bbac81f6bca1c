"""Experts and their routing: the C back end against the reference."""

import ctypes
import functools
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from kvplane.kernels.cpu import backend, compiler
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.formats import Q8_0, Format
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import (
    Activation,
    Buffer,
    Embed,
    Experts,
    KeepSampled,
    Norm,
    Routing,
)
from kvplane.kernels.reference.backend import ReferenceKernels
from support.formats import FORMATS, random_weight

REFERENCE = ReferenceKernels(torch.device("cpu"))
NO_CACHE = torch.empty(0, 2, 1, 1, 1024, 2)
TOKENS = 300  # with three experts each, they take two waves

EXACT = 5e-5
ROUNDED = 0.04
"""Of a row's norm, where the inputs of both products are rounded to int8 or bfloat16."""


@dataclass(frozen=True)
class Mixture:
    """Random experts, whose input and logits are embedded so that every back end has the same."""

    routing: Routing = Routing(chosen=3)  # noqa: RUF009 (frozen)
    count: int = 6
    hidden: int = 75
    inner: int = 41
    dtype: torch.dtype = torch.float32
    format: Format | None = None
    activation: Activation = Activation.SILU
    biased: bool = True
    in_place: bool = False  # with a norm, and onto its own input
    choice_bias: bool = False
    scales: bool = False

    def operations(self, kernels, logits=None):
        def matrices(outputs, inputs, gated):
            experts = [expert_of(self, outputs, inputs, seed) for seed in range(self.count)]
            if kernels is REFERENCE:
                experts = [(as_float(weight), bias) for weight, bias in experts]
            return kernels.pack_experts(experts, self.count, gated=gated)

        logits = normal(TOKENS, self.count, seed=1) if logits is None else logits
        x = Buffer(self.hidden)
        router = Buffer(self.count)
        experts = Experts(
            x=x,
            logits=router,
            routing=self.routing,
            gate_up=matrices(2 * self.inner, self.hidden, gated=True),
            down=matrices(self.hidden, self.inner, gated=False),
            out=x if self.in_place else Buffer(self.hidden),
            norm=Norm(normal(self.hidden, seed=2), 0.1) if self.in_place else None,
            accumulate=self.in_place,
            activation=self.activation,
            choice_bias=0.2 * normal(self.count, seed=3) if self.choice_bias else None,
            scales=1.5 + normal(self.count, seed=4).tanh() if self.scales else None,
        )
        table = 4 * normal(TOKENS, self.hidden)  # large enough to be clamped
        return [Embed(kernels.pack(table), x), Embed(kernels.pack(logits), router), experts]

    def run(self, kernels, tokens=range(TOKENS), logits=None):
        return run(kernels.prepare(self.operations(kernels, logits)), tokens)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@functools.cache
def expert_of(mixture, outputs, inputs, seed):
    weight = random_weight(mixture.format, outputs, inputs, mixture.dtype, seed)
    return weight, normal(outputs, seed=seed) if mixture.biased else None


def as_float(weight):
    return weight.float() if isinstance(weight, torch.Tensor) else weight.dequantised()


@functools.cache
def expected(mixture):
    return mixture.run(REFERENCE)


def run(program, tokens, sampled=()):
    layout = Layout.of(tokens, [0], [len(tokens)], [[0]], sampled, block_size=1024)
    return program(layout, NO_CACHE).clone()


def error(actual, right):
    norms = right.norm(dim=1)  # A row's terms may happen to cancel, which magnifies their rounding.
    return ((actual - right).norm(dim=1) / norms.maximum(norms.mean())).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_plain_experts_match_in_any_shape_and_batch(kernels, dtype):
    tolerance = ROUNDED if kernels.pairs and dtype == torch.bfloat16 else EXACT
    for mixture in (
        Mixture(dtype=dtype),
        Mixture(dtype=dtype, hidden=128, inner=64, biased=False, in_place=True),
        Mixture(dtype=dtype, inner=1 if tolerance == EXACT else 17, activation=Activation.GELU),
        Mixture(dtype=dtype, activation=Activation.CLAMPED),
        Mixture(Routing(chosen=1), count=1, dtype=dtype, hidden=1030, inner=5),
    ):
        program = kernels.prepare(mixture.operations(kernels))
        for rows in (1, 2, 5, 27, TOKENS, 3):
            actual = run(program, range(rows))
            assert error(actual, expected(mixture)[:rows]) < tolerance, (mixture, rows)


def test_quantised_experts_match_in_every_format(kernels):
    for name, format in FORMATS.items():
        mixture = Mixture(format=format, count=4, hidden=290, in_place=True)
        program = kernels.prepare(mixture.operations(kernels))
        for rows in (1, 100):
            assert error(run(program, range(rows)), expected(mixture)[:rows]) < ROUNDED, name


def test_the_two_products_may_differ_in_format(kernels):
    def spliced(back_end, first, second):
        *embeds, experts = Mixture(format=first).operations(back_end)
        down = Mixture(format=second).operations(back_end)[-1].down
        return run(back_end.prepare([*embeds, replace(experts, down=down)]), range(TOKENS))

    for formats in ((None, Q8_0), (Q8_0, None), (FORMATS["FP8 by row"], FORMATS["Q6_K"])):
        assert error(spliced(kernels, *formats), spliced(REFERENCE, *formats)) < ROUNDED, formats


ROUTINGS = [
    Mixture(Routing(chosen=6)),
    Mixture(Routing(chosen=2, renormalise=False), scales=True),
    Mixture(Routing(chosen=2, sigmoid=True, renormalise=False)),
    Mixture(Routing(chosen=3, sigmoid=True), choice_bias=True, scales=True),
    Mixture(Routing(chosen=3, sigmoid=True, groups=4, chosen_groups=2), 12, choice_bias=True),
    Mixture(Routing(chosen=10), count=130, hidden=8, inner=4),
]


def test_every_routing_matches(kernels):
    for mixture in ROUTINGS:
        assert error(mixture.run(kernels), expected(mixture)) < EXACT, mixture


def test_of_equal_scores_the_first_is_chosen(kernels):
    for mixture in ROUTINGS:
        logits = torch.zeros(1, mixture.count)
        actual = mixture.run(kernels, [0], logits)
        assert error(actual, mixture.run(REFERENCE, [0], logits)) < EXACT, mixture


def test_planted_faults_exceed_the_tolerance_for_rounding():
    routing = Routing(chosen=3, sigmoid=True, groups=4, chosen_groups=2)
    mixture = Mixture(routing, 12, format=Q8_0, choice_bias=True, scales=True)
    kernels = CpuKernels()
    *embeds, sound = mixture.operations(kernels)
    first, second, *rest = sound.down.each

    def error_with(**changes):
        program = kernels.prepare([*embeds, replace(sound, **changes)])
        return error(run(program, range(TOKENS)), expected(mixture))

    assert error_with() < ROUNDED
    for fault in (
        {"down": replace(sound.down, each=(second, first, *rest))},
        {"activation": Activation.CLAMPED},
        {"choice_bias": None},
        {"scales": None},
        {"routing": replace(routing, chosen=2)},
        {"routing": replace(routing, sigmoid=False)},
        {"routing": replace(routing, renormalise=False)},
        {"routing": replace(routing, chosen_groups=3)},
    ):
        assert error_with(**fault) > 5 * ROUNDED, fault


@pytest.mark.parametrize("format", [None, Q8_0], ids=str)
def test_a_token_gives_the_same_bits_in_any_batch(kernels, format):
    mixture = Mixture(dtype=torch.bfloat16, format=format, in_place=True)
    program = kernels.prepare(mixture.operations(kernels))
    together = run(program, range(TOKENS))
    for tokens in ([7], [299, 7], range(16), range(TOKENS - 1, 0, -2)):
        assert torch.equal(run(program, tokens), together[list(tokens)])


def test_the_number_of_threads_changes_no_bit(tmp_path, monkeypatch):
    """A library keeps the threads that it first started, so each count gets a copy of its own."""
    library = compiler.load_library()._name
    mixture = Mixture(format=Q8_0, in_place=True)
    results = []
    for threads in (1, 11):  # With so many, waves are longer.
        copy = shutil.copy(library, tmp_path / f"{threads}.so")
        monkeypatch.setattr(backend, "load_library", lambda _, copy=copy: ctypes.CDLL(str(copy)))
        kernels = CpuKernels(threads=threads)
        assert f" {threads} thread" in kernels.description
        results.append(mixture.run(kernels))
    assert torch.equal(*results)


def test_logits_that_are_not_finite_spoil_only_their_own_token(kernels):
    for mixture in ROUTINGS:
        logits = normal(7, mixture.count, seed=1)
        logits[0] = torch.nan
        logits[1, -1] = torch.nan
        logits[2, 2] = torch.inf
        logits[3] = -torch.inf
        logits[4, 0] = -torch.inf
        logits[5] = torch.inf
        actual = mixture.run(kernels, range(7), logits)
        assert actual[:2].isnan().all(), mixture
        assert actual[6].isfinite().all(), mixture
        right = mixture.run(REFERENCE, range(7), logits)
        torch.testing.assert_close(actual, right, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_an_expert_that_nobody_chose_adds_nothing(kernels):
    """Not even NaN, as it would if it were multiplied by a weight of zero."""
    mixture = Mixture()
    logits = normal(9, mixture.count)
    logits[:, 0] = -9
    *embeds, experts = mixture.operations(kernels, logits)
    spoilt = kernels.pack(torch.full((mixture.hidden, mixture.inner), torch.nan))
    down = replace(experts.down, each=(spoilt, *experts.down.each[1:]))
    actual = run(kernels.prepare([*embeds, replace(experts, down=down)]), range(9))
    assert torch.equal(actual, mixture.run(kernels, range(9), logits))


def test_only_sampled_tokens_are_mixed_and_there_may_be_none(kernels):
    mixture = Mixture(in_place=True)
    *embeds, experts = mixture.operations(kernels)
    x = Buffer(mixture.hidden, sampled_only=True)
    logits = Buffer(mixture.count, sampled_only=True)
    keeps = KeepSampled(experts.x, x), KeepSampled(experts.logits, logits)
    program = kernels.prepare([*embeds, *keeps, replace(experts, x=x, logits=logits, out=x)])
    assert run(program, range(9)).shape == (0, mixture.hidden)
    assert error(run(program, range(9), sampled=[2, 8]), expected(mixture)[[2, 8]]) < EXACT
