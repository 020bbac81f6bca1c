"""Workers' shards of a model add up to the whole."""

import pytest
import torch

from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.reference.backend import ReferenceKernels
from support.shards import logits_on
from support.tiny_model import NEWER


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3 with vision", *NEWER])
def test_the_parts_compute_the_whole(family_model, family, workers):
    reference = ReferenceKernels(torch.device("cpu"))
    expected = logits_on(1, family_model(family), reference)
    for kernels in (reference, CpuKernels()):
        actual = logits_on(workers, family_model(family), kernels)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("query", "kv"), [(64, 8), (28, 4), (9, 3), (4, 1), (5, 5)])
def test_any_number_of_workers_up_to_the_query_heads_works(family_model, query, kv):
    heads = {"num_attention_heads": query, "num_key_value_heads": kv}
    config = read_config(family_model("llama"), heads)
    for workers in range(1, query + 1):
        layers = [shard.config.layers[0] for shard in split(config, workers)]
        held = [(*layer.mixer.query_heads.taken, *layer.mixer.kv_heads.taken) for layer in layers]
        assert [head for queries, _ in held for head in queries] == list(range(query))
        assert workers > 112 // 8 or all(len(layer.mlp.inner) % 8 == 0 for layer in layers)
        for queries, keys in held:
            read = [keys[index // (len(queries) // len(keys))] for index in range(len(queries))]
            assert read == [head // (query // kv) for head in queries]
    with pytest.raises(SettingsError, match=f"is {query + 1}.*from 1 to {query}"):
        split(config, query + 1)
