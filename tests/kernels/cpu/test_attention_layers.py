"""Attention by itself, as a model that transformers runs calls it."""

import pytest
import torch

from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.interface import KernelError
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Attend, Buffer, Heads
from kvplane.kernels.reference.backend import ReferenceKernels

HEADS = Heads(query=4, kv=2, size=10)
TOKENS = 9
SCALE = 0.7
SINKS = torch.tensor([0.5, -1.0, 2.0, 0.0])
REFERENCE = ReferenceKernels(torch.device("cpu"))


def attend(layer=0, **fields):
    buffers = {"qkv": Buffer(8 * HEADS.size), "out": Buffer(4 * HEADS.size)}
    return Attend(rotations=None, heads=HEADS, layer=layer, scale=SCALE, **buffers, **fields)


def by_definition(operation, qkv):
    q, k, v = qkv.unflatten(1, (8, -1)).transpose(0, 1).split((4, 2, 2))
    scores = q @ k.repeat_interleave(2, dim=0).mT * SCALE
    if cap := operation.score_cap:
        scores = cap * (scores / cap).tanh()
    scores = scores.where(torch.ones(TOKENS, TOKENS).tril().bool(), -torch.inf).exp()
    sinks = 0 if operation.sinks is None else SINKS.exp()[:, None, None]
    weights = scores / (scores.sum(dim=-1, keepdim=True) + sinks)
    return (weights @ v.repeat_interleave(2, dim=0)).transpose(0, 1).flatten(1)


def assert_right_in_two_chunks(kernels, attends):
    layers = kernels.prepare_attention(attends)
    cache = torch.full(HEADS.cache_shape(len(attends), 3, 4), torch.nan)
    qkv = torch.randn(len(attends), TOKENS, 80, generator=torch.Generator().manual_seed(0))
    for start, end in ((0, 2), (2, TOKENS)):
        length = end - start
        layers.begin(Layout.of([0] * length, [start], [length], [[2, 0, 1]], [], 4), cache)
        for layer, operation in enumerate(attends):
            expected = by_definition(operation, qkv[layer])[start:end]
            torch.testing.assert_close(layers.attend(layer, qkv[layer, start:end]), expected)


def test_each_layer_attends_to_its_own_keys():
    for kernels in (REFERENCE, CpuKernels()):
        assert_right_in_two_chunks(kernels, [attend(0), attend(1, sinks=SINKS)])


def test_only_the_reference_caps_scores():
    capped = [attend(0, score_cap=1.5), attend(1, score_cap=2.0, sinks=SINKS)]
    assert_right_in_two_chunks(REFERENCE, capped)
    with pytest.raises(KernelError, match="do not cap"):
        CpuKernels().prepare_attention(capped)
