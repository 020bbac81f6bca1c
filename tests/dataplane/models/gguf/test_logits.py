"""A GGUF file gives the logits of transformers on the `gguf` library's dequantised weights."""

import functools

import numpy as np
import pytest
import torch

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.gguf import blocks
from kvplane.dataplane.models.gguf.table import FORMATS
from kvplane.dataplane.models.implementation import config_for
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.options import ModelOptions, settle_dtype
from kvplane.kernels import weights
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.reference.backend import ReferenceKernels
from support.gguf_files import q4_k_m, tiny_gguf
from support.shards import TOKENS, logits_on

REFERENCE = ReferenceKernels(torch.device("cpu"))

ROUNDING_TOLERANCE = 0.05
"""Of the logits' root mean square, for the C back end, which rounds activations to 8 bits."""

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 128}
GEMMA = {
    "model_type": "gemma3_text",
    "sliding_window": 12,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
    "keys": {
        "attention.sliding_window": 12,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e3,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    },
}
SMALL = {"types": "Q8_0", "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
GRANITE = SMALL | {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.25,
    "logits_scaling": 2.0,
    "keys": {
        "attention.scale": 0.5,
        "embedding_scale": 3.0,
        "residual_scale": 0.25,
        "logit_scale": 2.0,
    },
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
GLM = SMALL | {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "routed_scaling_factor": 2.5,
    "keys": EXPERTS
    | {
        "rope.dimension_count": 8,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_group_count": 2,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
    },
}
FAMILIES = {
    "smollm3": SMALL
    | {
        "model_type": "smollm3",
        "num_hidden_layers": 5,
        "pad_token_id": None,
        "keys": {"rope.freq_base": 2e6},
    },
    "granite": GRANITE | {"model_type": "granite"},
    "granite moe": GRANITE
    | {"model_type": "granitemoe", "num_local_experts": 4, "keys": GRANITE["keys"] | EXPERTS},
    "qwen3 moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "keys": EXPERTS | {"expert_feed_forward_length": 256},
    },
    "gpt-oss": SMALL
    | {
        "model_type": "gpt_oss",
        "types": lambda name: "MXFP4" if "_exps" in name else "Q8_0",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "sliding_window": 12,
        "keys": EXPERTS
        | {
            "expert_feed_forward_length": 64,
            "attention.sliding_window": 12,
            "rope.freq_base": 150_000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    },
    "glm4 moe": GLM,
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "mistral's wide heads": {"head_dim": 128, "rms_norm_eps": 0.01},
    "an old llama": {
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        "keys": {
            "attention.head_count_kv": None,
            "attention.key_length": None,
            "rope.scale_linear": 4.0,
        },
    },
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3 with yarn": {
        "model_type": "qwen3",
        "rope_parameters": YARN | {"factor": 4.0},
        "keys": {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 128,
        },
    },
    "gemma3": GEMMA | {"num_hidden_layers": 7, "query_pre_attn_scalar": 64},
    "gemma3 as deep as the 27B": GEMMA
    | {
        "types": "Q8_0",
        "num_hidden_layers": 62,
        "hidden_size": 32,
        "intermediate_size": 32,
        "head_dim": 16,
        "query_pre_attn_scalar": 8,
    },
}

of_type = functools.cache(tiny_gguf)


def error_of(tiny, tmp_path, kernels=REFERENCE, workers=1):
    folder = fetch_model(str(tiny.write(tmp_path / "model.gguf"))).folder
    with torch.no_grad():
        expected = tiny.model(torch.tensor([TOKENS])).logits[0]
    difference = logits_on(workers, folder, kernels) - expected
    return difference.norm() / expected.norm()


@pytest.fixture(autouse=True)
def rows_are_read_in_several_parts(monkeypatch):
    monkeypatch.setattr(weights, "WEIGHTS_AT_ONCE", 40_000)


@pytest.mark.parametrize("kind", [*FORMATS, "F32", "F16", "BF16"])
def test_each_type(tmp_path, kind):
    assert error_of(of_type(kind), tmp_path) < 1e-5


@pytest.mark.parametrize("kind", [*FORMATS, q4_k_m])
def test_each_type_with_rounded_activations(tmp_path, kind):
    assert error_of(of_type(kind), tmp_path, CpuKernels()) < ROUNDING_TOLERANCE


@pytest.mark.parametrize(
    ("kind", "plane"),
    [
        ("Q8_0", "scales"),
        ("Q4_0", "codes"),
        ("Q4_K", "subminimums"),
        ("Q5_K", "high_bits"),
        ("Q6_K", "subscales"),
    ],
)
def test_two_swapped_items_of_a_row_exceed_the_tolerance(tmp_path, monkeypatch, kind, plane):
    to_planes = blocks.TO_PLANES[kind]

    def with_fault(data):
        planes = to_planes(data)
        row = planes[plane].reshape(len(data), -1).copy()
        row[:, :4] = row[:, [2, 3, 0, 1]]
        return planes | {plane: row}

    monkeypatch.setitem(blocks.TO_PLANES, kind, with_fault)
    assert error_of(of_type(kind), tmp_path, CpuKernels()) > 2 * ROUNDING_TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    assert error_of(tiny_gguf(**FAMILIES[family]), tmp_path) < 1e-5


@pytest.mark.parametrize("family", ["granite moe", "gpt-oss"])
def test_workers_share_each_expert(tmp_path, family):
    assert error_of(tiny_gguf(**FAMILIES[family]), tmp_path, workers=2) < 1e-5


def test_a_file_says_why_it_takes_no_images(tmp_path):
    folder = fetch_model(str(tiny_gguf(**SMALL).write(tmp_path / "model.gguf"))).folder
    config = config_for(folder, ModelOptions())
    assert config.vision is None
    assert "GGUF" in config.why_no_images


def test_a_layer_for_multi_token_prediction_is_left_out(tmp_path):
    tiny = tiny_gguf(**GLM)
    extra = {name.replace("blk.1.", "blk.2."): tensor for name, tensor in tiny.tensors.items()}
    extra["blk.2.nextn.enorm.weight"] = tiny.tensors["output_norm.weight"]
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    assert error_of(tiny.changed(keys, extra), tmp_path) < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_count": 5}, r"ffn_gate_inp.weight .* has shape \(4, 64\), but .* \(5, 64\)"),
        ({"feed_forward_length": 64}, r"ffn_gate_exps.weight .* \(4, 96, 64\), but .* \(4, 64,"),
        ({"logit_scale": None}, "granitemoe.logit_scale"),
        ({"rope.scaling.finetuned": False}, "a Granite without RoPE"),
    ],
)
def test_a_mixture_unlike_its_metadata_is_refused(tmp_path, keys, message):
    tiny = tiny_gguf(**FAMILIES["granite moe"])
    with pytest.raises(UserError, match=message):
        error_of(tiny.changed({f"granitemoe.{key}": keys[key] for key in keys}), tmp_path)


def test_llama_3_keeps_its_rope_scaling_as_a_tensor(tmp_path):
    tiny = tiny_gguf(rope_parameters=LLAMA3, keys={"rope.freq_base": 500.0})
    assert error_of(tiny, tmp_path) > 0.1
    plain = 500.0 ** -(np.arange(32) / 32)
    factors = (plain / tiny.model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    scaled = tiny.changed(tensors={"rope_freqs.weight": (factors, "F32")})
    assert error_of(scaled, tmp_path) < 1e-5


@pytest.mark.parametrize(("kind", "workers"), [(q4_k_m, 2), (q4_k_m, 3), ("Q4_0", 4), ("F16", 3)])
def test_workers_compute_the_whole(tmp_path, kind, workers):
    assert error_of(of_type(kind), tmp_path, workers=workers) < 1e-5


@pytest.mark.parametrize(
    ("kind", "dtype"), [("Q4_0", "float16"), ("BF16", "bfloat16"), ("F32", "float32")]
)
def test_the_default_dtype_follows_the_file(tmp_path, kind, dtype):
    folder = fetch_model(str(of_type(kind).write(tmp_path / "model.gguf"))).folder
    assert settle_dtype("auto", read_config(folder)) == dtype
