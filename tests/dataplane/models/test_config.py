"""Configs as they are published: at full size, and with the oddities that tools leave in them."""

import json

import pytest

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.shard import split
from kvplane.dataplane.runner.memory import block_bytes, kv_bytes


def shape(model_type, layers, hidden, inner, heads, kv_heads, vocabulary, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **others,
    }


def tiny(model_type, **others):
    return shape(model_type, 2, 64, 112, 4, 2, 320, **others)


@pytest.fixture
def read(tmp_path):
    def read(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return read_config(tmp_path)

    return read


LARGE_GEMMAS = {
    "12B": (("gemma4_unified_text", 48, 3840, 15_360, 16, 8, 262_144), 1),
    "26B": (("gemma4_text", 30, 2816, 2112, 16, 8, 262_144), 2),
    "31B": (("gemma4_text", 60, 5376, 21_504, 32, 16, 262_144), 4),
}
"""Each with the KV heads of its full layers."""


@pytest.mark.parametrize("workers", range(1, 9))
@pytest.mark.parametrize("size", LARGE_GEMMAS)
def test_pages_waste_little_where_workers_copy_the_few_heads_of_some_layers(read, size, workers):
    sizes, kv_heads = LARGE_GEMMAS[size]
    config = read(shape(*sizes, attention_k_eq_v=True, num_global_key_value_heads=kv_heads))
    parts = [shard.config for shard in split(config, workers)]
    [groups] = {part.cache_map.groups for part in parts}
    taken = max(block_bytes(part, 1, 2) for part in parts) * len(groups.windows)
    assert 1 <= taken / max(kv_bytes(part, 2) for part in parts) < 1.2


@pytest.mark.parametrize(
    ("model_type", "idle"),
    [
        ("llama", {"layer_types": ["sliding_attention"] * 3, "sliding_window": [8, None]}),
        ("llama", {"original_max_position_embeddings": 0}),
        ("mistral", {"attention_bias": 1}),
        ("qwen2", {"attention_bias": 1, "use_sliding_window": 0, "sliding_window": -1}),
        ("gemma3_text", {"final_logit_softcapping": 0, "use_bidirectional_attention": 0}),
    ],
)
def test_fields_that_have_no_effect_refuse_nothing(read, model_type, idle):
    assert read(tiny(model_type, **idle)) == read(tiny(model_type))


def test_granite_may_have_the_older_name_for_its_layer_types(read):
    kinds = ["mamba", "attention"]
    older = read(tiny("granitemoehybrid", layers_block_type=kinds))
    assert older == read(tiny("granitemoehybrid", layer_types=kinds))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (tiny("granitemoe", num_experts_per_tok=0), "choose 0 of 8 experts"),
        (tiny("gemma4_unified_text", num_kv_shared_layers=2), "layer 0 reuses KV"),
        (
            tiny("qwen2", use_sliding_window=True, max_window_layers=0, sliding_window=-1),
            "layer 0 slides, but there is no sliding_window",
        ),
    ],
)
def test_a_config_that_contradicts_itself_is_explained(read, fields, message):
    with pytest.raises(UserError, match=f"not valid.*{message}"):
        read(fields)
