"""Ranks' shares of a model add up to the whole. Here the ranks are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.layers import AmongRanks, forward_pass, heads_of
from kvplane.dataplane.models.weights.checkpoint import open_checkpoint
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.layout import Layout
from kvplane.kernels.reference import ReferenceKernels

TOKENS = [*range(0, 320, 11), 319]


def logits_on(ranks, folder, kernels):
    shares, meeting, posted = split(read_config(folder), ranks), threading.Barrier(ranks), {}

    def load(share):
        def all_reduce(tensor):
            posted[share.rank] = tensor.clone()
            meeting.wait(60)
            tensor.copy_(sum(posted.values()))
            meeting.wait(60)

        among = AmongRanks(share.rank == 0, share.vocabulary.start, all_reduce)
        with open_checkpoint(folder, share, torch.float32) as read:
            return kernels.prepare(forward_pass(share.config, read, kernels, among))

    def step(share, program):
        groups, length = share.config.groups, len(TOKENS)
        table = range(len(groups.windows))
        cache = torch.zeros(heads_of(share.config).cache_shape(groups.layers, len(table), length))
        layout = Layout.of(TOKENS, [0], [length], [table], range(length), length, groups.windows)
        return program(layout, cache)

    with ThreadPoolExecutor(ranks) as threads:
        return torch.cat(list(threads.map(step, shares, list(map(load, shares)))), dim=1)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3 with vision"])
def test_the_parts_compute_the_whole(family_model, family, ranks):
    reference = ReferenceKernels(torch.device("cpu"))
    expected = logits_on(1, family_model(family), reference)
    for kernels in (reference, CpuKernels()):
        actual = logits_on(ranks, family_model(family), kernels)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("query", "kv"), [(64, 8), (28, 4), (9, 3), (4, 1), (5, 5)])
def test_any_number_of_ranks_up_to_the_query_heads_works(family_model, query, kv):
    heads = {"num_attention_heads": query, "num_key_value_heads": kv}
    config = msgspec.structs.replace(read_config(family_model("llama")), **heads)
    for ranks in range(1, query + 1):
        shares = split(config, ranks)
        assert [head for share in shares for head in share.query_heads] == list(range(query))
        assert ranks > 112 // 8 or all(len(share.inner) % 8 == 0 for share in shares)
        for share in shares:
            group = len(share.query_heads) // len(share.kv_heads)
            read = [share.kv_heads[index // group] for index in range(len(share.query_heads))]
            assert read == [head // (query // kv) for head in share.query_heads]
    with pytest.raises(SettingsError, match=f"is {query + 1}.*from 1 to {query}"):
        split(config, query + 1)
