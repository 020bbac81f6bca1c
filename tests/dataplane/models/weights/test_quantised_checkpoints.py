"""A quantised checkpoint gives the logits of the weights that another library dequantises."""

import copy
import functools
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.checkpoint import as_stored, open_checkpoint
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.reference.backend import ReferenceKernels
from kvplane.kernels.weights import format_of
from support.quantised_models import awq, compressed, fp8, gptq, group, renamed
from support.shards import TOKENS, logits_on
from support.tiny_model import FAMILIES, build_tiny_model

REFERENCE = ReferenceKernels(torch.device("cpu"))
ROUNDED_ACTIVATIONS = 0.03
"""Of the logits' norm, for a back end that rounds activations to 8 bits."""

# Two workers cut o_proj at column 48, inside a group. Blocks of 64 leave short ones at the edges.
SHAPE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6}
DOWN = "model.layers.1.mlp.down_proj"

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}
MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
BY_TOKEN = {"strategy": "token", "dynamic": True}


def modelopt(written, algorithm, **changes):
    fields = {"quant_algo": algorithm, "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}
    return renamed(written, {"quantization": fields}, "hf_quant_config.json", **changes)


NOT_BY_MODELOPT = ("lm_head", r"re:model\.layers\.0\.self_attn")
CHECKPOINTS = {
    "FP8 by tensor": lambda model: compressed(model, group(**FP8, activations=FP8)),
    "FP8 by channel": lambda model: compressed(
        model, group(**FP8, strategy="channel"), scale_dtype=torch.bfloat16
    ),
    "FP8 by block": lambda model: compressed(
        model, group(**FP8, strategy="block", block_structure=[64, 64])
    ),
    "W8A8": lambda model: compressed(model, group(strategy="channel", activations=BY_TOKEN)),
    "W8A8 with zero points": lambda model: compressed(
        model, group(strategy="channel", symmetric=False, activations=BY_TOKEN)
    ),
    "W8A16": lambda model: compressed(model, group(group_size=32)),
    "W4A16": lambda model: compressed(
        model, group(**INT4, actorder="weight"), scale_dtype=torch.bfloat16
    ),
    "W4A16 with zero points": lambda model: compressed(model, group(**INT4, symmetric=False)),
    "MXFP4": lambda model: compressed(model, group(**MXFP4)),
    "NVFP4": lambda model: compressed(model, group(**NVFP4)),
    "several groups, with embeddings and head": lambda model: compressed(
        model,
        group("Linear", "Embedding", **INT4),
        group("re:.*(v|gate)_proj$", **FP8, strategy="channel"),
        group("model.layers.1.self_attn.v_proj", group_size=32, symmetric=False),
        ignore=[r"re:.*0\.self_attn\.k_proj", DOWN],
    ),
    "fp8 by tensor": lambda model: renamed(
        written := fp8(model, ignored_layers=[DOWN]),
        written.quantisation,
        weight_scale_inv=("weight_scale", torch.squeeze),
    ),
    "fp8 by block": lambda model: fp8(model, [16, 32]),
    "fp8 with powers of two": lambda model: fp8(model, [16, 32], "ue8m0"),
    "fbgemm_fp8": lambda model: renamed(
        compressed(model, group(**FP8, strategy="channel"), ignore=["lm_head", DOWN]),
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head", DOWN]},
    ),
    "ModelOpt FP8": lambda model: modelopt(
        compressed(model, group(**FP8), ignore=NOT_BY_MODELOPT),
        "FP8",
        weight_scale=("weight_scale", torch.squeeze),
    ),
    "ModelOpt NVFP4": lambda model: modelopt(
        compressed(model, group(**NVFP4), ignore=NOT_BY_MODELOPT),
        "NVFP4",
        weight_packed=("weight", torch.clone),
        weight_global_scale=("weight_scale_2", lambda scale: 1 / scale.squeeze()),
    ),
    "AWQ": lambda model: awq(model, 32, ["o_proj"], lm_head=True),
    "GPTQ": lambda model: gptq(
        compressed(
            model,
            group(**INT4),
            group("re:.*o_proj", group_size=16),
            ignore=["lm_head", "model.layers.1.self_attn.k_proj"],
            scale_dtype=torch.float16,
        ),
        bits=4,
        group_size=32,
        sym=True,
        dynamic={"+:.*o_proj": {"bits": 8, "group_size": 16}, r"-:.*\.1\..*k_proj": {}},
    ),
    "GPTQ with zero points": lambda model: gptq(
        compressed(model, group(**INT4, symmetric=False)), bits=4, group_size=32, sym=False
    ),
    "GPTQ by row in 8 bits": lambda model: gptq(
        compressed(model, group(strategy="channel", symmetric=False)),
        "quantize_config.json",
        bits=8,
        group_size=-1,
        sym=False,
        desc_act=True,
    ),
    "GPTQ v2": lambda model: gptq(
        compressed(model, group(**INT4, symmetric=False)),
        bits=4,
        group_size=32,
        sym=False,
        checkpoint_format="gptq_v2",
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build_tiny_model(tmp_path_factory.mktemp("plain"), **FAMILIES["llama"], **SHAPE)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def written(model):
    """Gives a copy of a checkpoint, which a test may damage."""
    write = functools.cache(lambda name: CHECKPOINTS[name](model))
    return lambda name: copy.deepcopy(write(name))


def expected_logits(model, checkpoint):
    model = copy.deepcopy(model)
    assert not model.load_state_dict(checkpoint.dequantised, strict=False).unexpected_keys
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_those_of_the_dequantised_weights(model, written, name, tmp_path, caplog):
    checkpoint = written(name)
    folder = checkpoint.save(model, tmp_path)
    expected = expected_logits(model, checkpoint)
    caplog.clear()
    assert read_config(folder).formats.keys() == checkpoint.dequantised.keys()
    for workers in (1, 3) if name == "AWQ" else (1, 2):  # Three cut AWQ's head inside a word.
        actual = logits_on(workers, folder, REFERENCE)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert error(logits_on(2, folder, CpuKernels()), expected) < ROUNDED_ACTIVATIONS
    assert [message for message in caplog.messages if "Gate and up differ" not in message] == []

    # A planted fault: neighbouring bytes change places in one matrix of the fourteen.
    names = (
        f"model.layers.0.mlp.down_proj.{end}" for end in ("weight", "weight_packed", "qweight")
    )
    [codes] = checkpoint.tensors.keys() & names
    pairs = checkpoint.tensors[codes].contiguous()
    swapped = pairs.view(torch.uint8).view(-1, 2).flip(1).view(len(pairs), -1)
    checkpoint.tensors[codes] = swapped.view(pairs.dtype)
    faulty = logits_on(1, checkpoint.save(model, tmp_path), CpuKernels())
    assert error(faulty, expected) > 10 * ROUNDED_ACTIVATIONS


@pytest.mark.parametrize("name", ["AWQ", "NVFP4", "several groups, with embeddings and head"])
def test_sizes_are_those_of_what_is_read(model, written, name, tmp_path, caplog):
    folder = written(name).save(model, tmp_path)
    shard = split(as_stored(read_config(folder), folder), 2)[1]
    sizes = shard.sizes(4)
    with open_checkpoint(folder, shard, torch.float32) as read:
        for weight_name, cut in shard.cuts.items():
            weight = read(weight_name, cut.taken_shape)
            if weight_name in shard.dequantised:
                assert sizes[weight_name] == 4 * weight.shape[0] * weight.shape[1]
            else:
                assert format_of(weight) == shard.config.formats.get(weight_name)
                assert sizes[weight_name] == weight.nbytes
    assert len(shard.dequantised) == (4 if name.startswith("several") else 0)


def test_a_multimodal_config_may_name_modules_as_any_transformers_did(family_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(family_model("gemma3 with vision"))
    ignore = ["lm_head", "re:.*vision", "model.language_model.layers.0.mlp.down_proj"]
    checkpoint = compressed(model, group(**FP8, strategy="channel"), ignore=ignore)
    expected = expected_logits(model, checkpoint)
    for prefix in ("model.language_model", "language_model.model"):
        checkpoint.quantisation["ignore"] = ["lm_head", f"{prefix}.layers.0.mlp.down_proj"]
        folder = checkpoint.save(model, tmp_path)
        assert len(read_config(folder).formats) == 13
        torch.testing.assert_close(logits_on(1, folder, REFERENCE), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("writer", [{}, {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}])
def test_gptq_with_zero_points_of_0_and_no_word_of_symmetry(model, tmp_path, writer):
    model = copy.deepcopy(model)
    model.get_submodule(DOWN).weight.data[::3].abs_()
    plain = compressed(model, group(**INT4, symmetric=False))
    checkpoint = gptq(plain, bits=4, group_size=32, **writer)
    actual = logits_on(1, checkpoint.save(model, tmp_path), REFERENCE)
    torch.testing.assert_close(actual, expected_logits(model, checkpoint), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stray", ['{"bits": 4}', '{"bits": 3, "desc_act": true}', "no JSON"])
def test_a_side_file_beside_plain_weights_is_ignored(model, tmp_path, stray):
    for name, size in (("quantize_config.json", "1GB"), ("hf_quant_config.json", "100KB")):
        model.save_pretrained(folder := tmp_path / size, max_shard_size=size)
        (folder / name).write_text(stray)
        assert as_stored(read_config(folder), folder).quant_method is None


def test_a_quantised_head_is_untied_from_the_embeddings(model, written, tmp_path):
    checkpoint = written("AWQ")
    checkpoint.fields["tie_word_embeddings"] = True
    actual = logits_on(1, checkpoint.save(model, tmp_path), REFERENCE)
    torch.testing.assert_close(actual, expected_logits(model, checkpoint), atol=1e-4, rtol=0)


def test_a_config_need_not_list_what_is_left_in_16_bits(model, written, tmp_path, caplog):
    checkpoint = written("AWQ")
    checkpoint.quantisation["modules_to_not_convert"] = None
    actual = logits_on(1, checkpoint.save(model, tmp_path), REFERENCE)
    torch.testing.assert_close(actual, expected_logits(model, checkpoint), atol=1e-4, rtol=0)
    assert "quantises 2 tensors that the weights have in floats" in caplog.text


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"k_scale": 0.5, "v_scale": [0.25]}, (0.5, 0.25)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": [0.5, 2.0], "v_scale": 0.0, "q_scale": 3.0}, (2.0, 1.0)),
    ],
)
def test_kv_scales_are_found(model, written, tmp_path, caplog, stored, expected):
    checkpoint = written("FP8 by tensor")
    checkpoint.quantisation["kv_cache_scheme"] = FP8
    for name, scale in stored.items():
        checkpoint.tensors[f"model.layers.1.self_attn.{name}"] = torch.tensor(scale)
    folder = checkpoint.save(model, tmp_path)
    config = as_stored(read_config(folder), folder)
    assert [config.cache_scales(layer) for layer in (0, 1)] == [(1.0, 1.0), expected]
    with open_checkpoint(folder, split(config, 1)[0], torch.float32):
        assert not caplog.messages


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "lm_head": True}
GPTQ = AWQ | {"quant_method": "gptq"}


@pytest.mark.parametrize(
    ("name", "claimed", "message"),
    [
        ("GPTQ v2", AWQ, r"96 x 96 weights in AWQ's int4.*qweight has shape \(12, 96\), not \(96"),
        ("AWQ", GPTQ, "GPTQ's int4 in groups of 32, but its qweight has shape"),
        ("W4A16", AWQ, "has no qweight, only weight_packed, weight_scale"),
        ("AWQ", AWQ | {"group_size": 16}, r"groups of 16, but its scales has shape \(3, "),
        ("GPTQ v2", GPTQ | {"bits": 8}, "int8 in groups of 32, but its qweight has shape"),
        ("GPTQ v2", GPTQ | {"sym": True}, "not symmetric"),
        ("W8A8", {"quant_method": "fp8"}, "stored as I8, not F8_E4M3"),
        ("fp8 by block", {"quant_method": "fp8"}, "fp8 by row, but its weight_scale_inv has shape"),
        ("fp8 by block", None, "weight stored as F8_E4M3.*has no quantization_config"),
        ("AWQ", None, "qweight stored as I32.*has no quantization_config"),
        ("AWQ", AWQ | {"lm_head": False}, "lm_head is quantised.*leaves it in 16 bits"),
        ("W4A16 with zero points", "W4A16", "not symmetric"),
        ("W4A16", "W4A16 with zero points", "has no weight_zero_point"),
        ("NVFP4", "MXFP4", "weight_scale is stored as F8_E4M3"),
    ],
)
def test_a_mislabelled_checkpoint_is_refused(model, written, tmp_path, name, claimed, message):
    checkpoint = written(name)
    checkpoint.quantisation = written(claimed).quantisation if isinstance(claimed, str) else claimed
    folder = checkpoint.save(model, tmp_path)
    with pytest.raises(UserError, match=message):
        as_stored(read_config(folder), folder)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("FP8 by channel", "weight_scale", None, "has no weight_scale"),
        ("NVFP4", "weight_global_scale", None, "has no weight_global_scale"),
        ("GPTQ", "qzeros", torch.zeros(5, 12).int(), "not all in the middle"),
        ("AWQ", "qzeros", None, "has no qzeros"),
        ("GPTQ v2", "g_idx", torch.arange(160).int() % 5, "groups in activation order"),
        ("W4A16", "weight_g_idx", torch.arange(160).int() % 5, "groups in activation order"),
        ("ModelOpt NVFP4", "pre_quant_scale", torch.ones(160), "pre_quant_scale, which is not"),
    ],
)
def test_a_missing_or_unknown_tensor_is_named(
    model, written, tmp_path, name, part, tensor, message
):
    checkpoint = written(name)
    checkpoint.tensors.pop(f"{DOWN}.{part}", None)
    if tensor is not None:
        checkpoint.tensors[f"{DOWN}.{part}"] = tensor
    folder = checkpoint.save(model, tmp_path)
    with pytest.raises(UserError, match=f"{DOWN}.*{message}"):
        as_stored(read_config(folder), folder)


def test_plain_weights_under_a_quantised_config_are_refused(model, written, tmp_path):
    checkpoint = written("AWQ")
    checkpoint.tensors = model.state_dict()
    folder = checkpoint.save(model, tmp_path)
    with pytest.raises(UserError, match="quantised by awq, but none is"):
        as_stored(read_config(folder), folder)
    assert not as_stored(read_config(folder, {"quantization_config": None}), folder).formats


def test_a_truncated_file_is_refused(model, written, tmp_path):
    path = written("GPTQ").save(model, tmp_path) / "model.safetensors"
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(UserError, match="truncated"):
        as_stored(read_config(tmp_path), tmp_path)
