"""Each family's logits against those of transformers, through the real engine and ledger."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.checkpoint import as_stored
from kvplane.dataplane.models.weights.shard import split
from support.recorded_logits import (
    BLOCK_SIZE,
    PROMPTS,
    Recording,
    batched_in_chunks_and_then_alone_from_the_cache,
    logit_errors,
    preempted,
    submit,
    transformers_model,
    world_of,
)
from support.thread_workers import ThreadWorker
from support.tiny_model import FAMILIES, build_tiny_model


def assert_logits_match(folder, world):
    assert logit_errors(transformers_model(folder), world).max() < 1e-4


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_chunks_and_then_with_cache_hits(family_model, family, kernels):
    runner = Recording(family_model(family), kernels=kernels)
    assert any(runner.footprint.windows) == bool(FAMILIES[family].get("sliding_window"))
    world = batched_in_chunks_and_then_alone_from_the_cache(runner)
    assert_logits_match(family_model(family), world)


@pytest.mark.parametrize("family", FAMILIES)
def test_after_preemption_with_and_without_swap(family_model, family):
    runner = Recording(family_model(family), kernels="cpu")
    for swap in (False, True):
        assert_logits_match(family_model(family), preempted(runner, swap))


@pytest.mark.system
@pytest.mark.parametrize("family", FAMILIES)
def test_on_two_workers(family_model, family, monkeypatch):
    folder = family_model(family)
    options = {"device": "cpu", "kernels": "cpu", "tensor_parallel_size": 2}
    second = ThreadWorker(monkeypatch, folder, BLOCK_SIZE, **options)
    runner = Recording(folder, remotes=[second], **options)
    assert_logits_match(folder, batched_in_chunks_and_then_alone_from_the_cache(runner))
    for swap in (False, True):
        assert_logits_match(folder, preempted(runner, swap))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_alone_gives_the_number_of_parameters(family_model, family):
    model = transformers_model(family_model(family))
    stored = {tensor.data_ptr(): (name, tensor) for name, tensor in model.state_dict().items()}
    text = (t for name, t in stored.values() if not re.search("vision|visual|modal", name))
    [shard] = split(read_config(family_model(family)), 1)
    assert shard.parameters == sum(tensor.numel() for tensor in text)


@pytest.mark.parametrize(
    ("family", "dropped", "added"),
    [
        ("qwen2", "layer_types", {"sliding_window": 8, "max_window_layers": 1, "rope_theta": 1e6}),
        ("qwen2 with a window", "layer_types", {}),
        ("qwen3", "layer_types", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("mistral", "sliding_window", {}),
        (
            "gemma3",
            "layer_types",
            {
                "sliding_window_pattern": 3,
                "rope_theta": 5e4,
                "rope_local_base_freq": 200.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_configs_as_transformers_4_wrote_them(family_model, tmp_path, family, dropped, added):
    folder = shutil.copytree(family_model(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config[dropped]
    (folder / "config.json").write_text(json.dumps(config | added))
    world = world_of(Recording(folder, kernels="cpu"))
    submit(world, PROMPTS[0], tokens=3)
    world.drain()
    assert_logits_match(folder, world)


def test_gemma_4_unified_has_the_same_text_model(tmp_path):
    heads = {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1}
    build_tiny_model(tmp_path, "gemma4_unified", sliding_window=12, attention_k_eq_v=True, **heads)
    world = world_of(Recording(tmp_path, kernels="cpu"))
    submit(world, PROMPTS[0], tokens=3)
    world.drain()
    assert_logits_match(tmp_path, world)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_found_however_it_is_nested(family_model, tmp_path, prefix):
    original = family_model("gemma3 with vision")
    folder = shutil.copytree(original, tmp_path / "model")
    tensors = load_file(original / "model.safetensors")
    old = next(name for name in tensors if "embed_tokens" in name).partition("embed_tokens")[0]
    save_file({n.replace(old, prefix): t for n, t in tensors.items()}, folder / "model.safetensors")
    world = world_of(Recording(folder, kernels="cpu"))
    submit(world, PROMPTS[1], tokens=2)
    world.drain()
    assert_logits_match(original, world)


HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


def without(tensors, ending):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


DISAGREEMENTS = {
    "a trained head": lambda t: t | {HEAD: t[EMBEDDINGS].flip(0)},
    "a head that differs in one row": lambda t: (
        t | {HEAD: torch.cat([t[EMBEDDINGS][:-1], t[EMBEDDINGS][:1]])}
    ),
    "only the head": lambda t: without(t, EMBEDDINGS) | {HEAD: t[EMBEDDINGS]},
    "no prefix": lambda t: {name.removeprefix("model."): tensor for name, tensor in t.items()},
    "a missing bias": lambda t: without(t, "k_proj.bias"),
    "a bias too many": lambda t: t | {"model.layers.0.self_attn.o_proj.bias": torch.ones(64)},
}


@pytest.mark.parametrize("change", DISAGREEMENTS)
def test_tensors_that_disagree_with_a_tied_config(family_model, tmp_path, change):
    folder = shutil.copytree(family_model("qwen2"), tmp_path / "model")
    tensors = DISAGREEMENTS[change](load_file(family_model("qwen2") / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    world = world_of(Recording(folder, kernels="cpu"))
    submit(world, PROMPTS[1], tokens=2)
    world.drain()
    assert_logits_match(folder, world)


def test_a_copy_of_the_embeddings_takes_no_memory(family_model, tmp_path):
    tensors = load_file(family_model("qwen2") / "model.safetensors")
    save_file(tensors | {HEAD: tensors[EMBEDDINGS].clone()}, tmp_path / "model.safetensors")
    assert as_stored(read_config(family_model("qwen2")), tmp_path).tie_word_embeddings
