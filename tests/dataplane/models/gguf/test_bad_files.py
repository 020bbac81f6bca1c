"""What the user is told of a file that will not do."""

import random
import struct

import numpy as np
import pytest
import torch

from kvplane.common.errors import UserError
from kvplane.dataplane.models.gguf.header import read_header
from kvplane.dataplane.models.gguf.weights import gguf_weights
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.options import ModelOptions
from support.gguf_files import random_tensor, tiny_gguf

UP = "blk.1.ffn_up.weight"


def tensor(kind, *shape):
    return random_tensor("", shape, kind, np.random.default_rng(0)), kind


def put(data, at, layout, value):
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


def after(data, text):
    return data.index(text.encode()) + len(text)


def retyped(data, number):
    """The type follows the number of axes and two axes."""
    return put(data, after(data, UP) + 20, "<I", number)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a GGUF file: it is empty"),
        (lambda data: data[:6], "is not a GGUF file"),
        (lambda data: b"tjgg" + data[4:], "starts with b'tjgg"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"\n<!DOCTYPE html><html>", "is a web page.*/resolve/"),
        (lambda data: put(data, 4, "<I", 1), "version 1, and only 2 and 3"),
        (lambda data: put(data, 4, ">I", 3), "big-endian"),
        (lambda data: data[:2000], "truncated: it has 2,000 bytes, but its header goes on"),
        (lambda data: data[:-1], "truncated.*its tensors end at byte"),
        (lambda data: put(data, 8, "<Q", 2**60), "claims 1,152,[0-9,]+ tensors"),
        (lambda data: put(data, 16, "<Q", 2**32), "claims 4,294,967,296 keys"),
        (lambda data: put(data, 24, "<Q", 2**40), "claims to be at least .* bytes long"),
        (lambda data: put(data, after(data, "ggml.tokens") + 8, "<Q", 2**30), "items in an array"),
        (lambda data: put(data, after(data, "ggml.tokens"), "<I", 77), "unknown type 77"),
        (lambda data: put(data, after(data, UP), "<I", 2**31), "2,147,483,648 axes"),
        (lambda data: put(data, after(data, UP) + 4, "<Q", 100), "rows of 100.*blocks of 256"),
        (lambda data: retyped(data, 13), f"{UP} has 73,728 bytes, but .* in Q5_K takes 90,112"),
        (lambda data: data + bytes(999), "output.weight has [0-9,]+ bytes, but"),
        (lambda data: retyped(data, 99), "1 tensor of type 99"),
        (lambda data: data.replace(b"blk.0.ffn_up", b"blk.1.ffn_up"), f"lists {UP} twice"),
    ],
)
def test_damaged_bytes(tiny, tmp_path, damage, message):
    path = tiny.write(tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"model.gguf .*{message}"):
        fetch_model(str(path))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "phi3"}, "architecture phi3 .*llama, qwen2, qwen3, gemma3"),
        ({"general.architecture": "clip"}, "image projector"),
        ({"general.type": "adapter"}, "of the type adapter, not a model"),
        ({"general.alignment": 48}, "no power of two"),
        ({"llama.expert_count": 8}, "mixture of 8 experts"),
        ({"llama.attention.causal": False}, "bidirectional"),
        ({"llama.block_count": None}, "missing required key `llama.block_count`"),
        ({"llama.block_count": 2**30}, "<= 10000 - at `llama.block_count`"),
        ({"llama.block_count": 3}, r"lacks the tensor blk\.2\."),
        ({"llama.block_count": 1}, r"9 tensors that kvplane cannot use.*blk\.1\."),
        ({"llama.feed_forward_length": [512, 256]}, "got `array` - at `llama.feed_forward_length`"),
        ({"llama.attention.head_count_kv": 4}, r"attn_k.weight .*\(128, 256\).*for \(256, 256\)"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE type longrope is not supported"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "attn_factor of 1.5"),
        ({"llama.rope.dimension_count": 32}, "partial_rotary_factor 0.5"),
        ({"split.count": 2}, "split.count 2.*-00001-of-00003"),
        ({"tokenizer.ggml.pre": "falcon"}, "pre-tokenizer falcon .*--tokenizer"),
        ({"tokenizer.ggml.merges": None}, "it has no merges.*--tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer t5 .*--tokenizer"),
        ({"tokenizer.ggml.merges": ["<| user|>"]}, "vocabulary .* is not valid.*--tokenizer"),
        ({"tokenizer.ggml.token_type": [1]}, "differ in number"),
        ({"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}, "has no vocabulary"),
    ],
)
def test_metadata_that_is_unsupported_or_wrong(tiny, tmp_path, metadata, message):
    with pytest.raises(UserError, match=message):
        fetch_model(str(tiny.changed(metadata).write(tmp_path / "model.gguf")))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"token_embd.weight": tensor("Q8_0", 300, 256)}, "320 tokens, but has embeddings for 300"),
        ({UP: tensor("Q8_0", 256, 512)}, rf"{UP} .*shape \(256, 512\)"),
        ({UP: tensor("Q5_1", 512, 256)}, "1 tensor of Q5_1, and only Q8_0.*model's Q4_K_M"),
        ({"output_norm.weight": tensor("Q8_0", 256)}, "only a matrix"),
        ({"rope_freqs.weight": (np.ones(5, "f4"), "F32")}, r"rope_freqs.*\(5,\).*\(32,\)"),
        ({"rope_freqs.weight": (np.zeros(32, "f4"), "F32")}, "rope_freqs.*not positive"),
        ({"blk.0.ffn_up.scale": tensor("F32", 1)}, "cannot use.*ffn_up.scale"),
    ],
)
def test_tensors_that_are_unsupported_or_wrong(tiny, tmp_path, tensors, message):
    with pytest.raises(UserError, match=message):
        fetch_model(str(tiny.changed(tensors=tensors).write(tmp_path / "model.gguf")))


def test_a_wrong_type_of_the_right_size_shows_when_it_is_read(tiny, tmp_path):
    data, _ = tiny.tensors[UP]
    path = tiny.changed(tensors={UP: (data, "Q4_0")}).write(tmp_path / "model.gguf")
    stored = gguf_weights(fetch_model(str(path)).folder)["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(UserError, match=f"{UP} has scales that are no numbers.*not in Q4_0"):
        stored.read((range(512), range(256)), torch.float32)


def test_one_message_has_all_that_is_unsupported_and_the_files_that_can_work(tmp_path):
    narrow = tiny_gguf("Q5_0", hidden_size=64).changed({"tokenizer.ggml.pre": "bloom"})
    with pytest.raises(UserError, match=r"Q5_0.*model's Q8_0, Q4_0 or F16 file.*Also: .*bloom"):
        fetch_model(str(narrow.write(tmp_path / "model-Q4_K_M.gguf")))


def test_the_flags_are_checked_against_the_file(tiny, tmp_path):
    path = str(tiny.write(tmp_path / "model.gguf"))
    with pytest.raises(UserError, match=r"--tensor-parallel-size is 5.*context is 512"):
        fetch_model(path, options=ModelOptions(tensor_parallel_size=5), max_model_len=600)
    longer = ModelOptions(hf_overrides={"max_position_embeddings": 600})
    assert fetch_model(path, options=longer, max_model_len=600).folder.is_dir()


def test_a_changed_byte_of_the_header_is_harmless_or_explained(tiny, tmp_path):
    path = tiny.write(tmp_path / "model.gguf")
    whole = path.read_bytes()
    end = min(info.offset for info in read_header(path).tensors.values())
    # The tokens' texts, which lie between these, would take most of the changes.
    places = [*range(after(whole, "ggml.tokens") + 20), *range(after(whole, "eos_token_id"), end)]
    chance = random.Random(0)
    refused = 0
    for place in chance.sample(places, 100):
        path.write_bytes(put(whole, place, "B", chance.randrange(256)))
        try:
            fetch_model(str(path))
        except UserError:
            refused += 1
    assert refused > 50
