"""Our logits against those of transformers, on tiny random models."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, StepOutput
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.tiny_model import FAMILIES, build_tiny_llama, build_tiny_model

GREEDY = SamplingParams(temperature=0)
BACK_ENDS = ["reference", "cpu"]
TOKENS = random.Random(0).choices(range(300), k=90)
CHUNKS = [1, 37, 1, 1, 2, 16, 31, 1]
STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "plain": {},
    "sharded": {"max_shard_size": "60KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 24, "num_key_value_heads": 1},
    "odd sizes": {"hidden_size": 40, "intermediate_size": 51, "vocab_size": 301},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **STRETCHED,
        }
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", **STRETCHED}},
    "yarn with options": {
        "rope_parameters": {
            "rope_type": "yarn",
            "beta_fast": 8.0,
            "beta_slow": 2.0,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            **STRETCHED,
        }
    },
}


def their_logits(folder: Path, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0].float()
    return logits[torch.tensor(CHUNKS).cumsum(0) - 1]


def our_logits(folder: Path, **settings) -> torch.Tensor:
    executor = ModelRunner(folder, device="cpu", **settings)
    blocks = executor.footprint.table_length(len(TOKENS) + 3 * executor.footprint.block_size)
    executor.allocate(blocks)
    table = random.Random(1).sample(range(blocks), blocks)
    logits, start = [], 0
    for length in CHUNKS:
        batch = Batch(TOKENS[start : start + length], [start], [length], [table], [GREEDY])
        logits.append(executor.logits(batch).clone())
        start += length
    return torch.cat(logits)


@pytest.fixture(scope="module")
def plain(tmp_path_factory) -> Path:
    return build_tiny_llama(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_match_in_chunks(name, kernels, tmp_path):
    folder = build_tiny_llama(tmp_path, **MODELS[name])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (name == "sharded")
    ours = our_logits(folder, kernels=kernels)
    torch.testing.assert_close(ours, their_logits(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("block_size", [1, 3, 8, 32])
def test_any_block_size_works(plain, block_size, kernels):
    ours = our_logits(plain, kernels=kernels, block_size=block_size)
    torch.testing.assert_close(ours, their_logits(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "bfloat16"), ("llama", "float16"), ("gemma3", "bfloat16"), ("qwen3", "float16")],
)
def test_16_bits_are_as_close_to_float32_as_in_transformers(family, dtype, kernels, tmp_path):
    folder = build_tiny_model(tmp_path, dtype=dtype, hidden_size=72, **FAMILIES[family])
    exact = their_logits(folder)
    our_error = (our_logits(folder, kernels=kernels) - exact).norm()
    their_error = (their_logits(folder, getattr(torch, dtype)) - exact).norm()
    assert 0 < our_error < 1.1 * their_error


def test_rope_fields_of_transformers_4_are_read(tmp_path):
    folder = build_tiny_llama(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(our_logits(folder), their_logits(folder), atol=1e-4, rtol=0)


def step(runner, batch):
    runner.forward(batch)
    runner.sample(batch)
    return runner.collect()


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_only_rows_that_sample_yield_tokens(plain, kernels):
    executor = ModelRunner(plain, device="cpu", kernels=kernels)
    executor.allocate(8)
    assert step(executor, Batch(TOKENS[:20], [0], [20], [[0, 1]], [None])) == StepOutput([], [0])
    rows = TOKENS[20:38] + TOKENS[:5] + TOKENS[:1]
    batch = Batch(rows, [20, 0, 0], [18, 5, 1], [[0, 1, 2], [3], [4]], [GREEDY, None, GREEDY])
    expected = their_logits(plain).argmax(dim=1).tolist()
    assert step(executor, batch) == StepOutput([expected[1], expected[0]], counts=[1, 0, 1])


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_a_row_that_turns_to_nan_fails_alone(plain, kernels, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(plain)
    model.model.embed_tokens.weight.data[319] = torch.nan
    model.save_pretrained(tmp_path)
    executor = ModelRunner(tmp_path, device="cpu", kernels=kernels)
    executor.allocate(2)
    first = int(their_logits(plain)[0].argmax())
    batch = Batch([5, 319, 6, TOKENS[0]], [0, 0], [3, 1], [[0], [1]], [SamplingParams(), GREEDY])
    assert step(executor, batch) == StepOutput([first], counts=[0, 1], failed=[0])
    assert step(executor, Batch(TOKENS[:1], [0], [1], [[0]], [GREEDY])).tokens == [first]
