"""Checkpoints with experts, state or towers, in the layouts and formats that people publish."""

import copy
import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.checkpoint import as_stored, open_checkpoint
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.formats import MXFP4
from kvplane.kernels.reference.backend import ReferenceKernels
from support.linear_modules import linear_modules, stacked
from support.quantised_models import Written, awq, compressed, fp8, gptq, group, renamed
from support.shards import TOKENS, logits_on
from support.tiny_model import NEWER, build_tiny_model

REFERENCE = ReferenceKernels(torch.device("cpu"))
QWEN35 = "qwen3.5 moe with vision"
GEMMA_MOE = "gemma4 moe with vision"
EXPERTS = "model.layers.0.mlp.experts"

INT4 = {"num_bits": 4, "group_size": 16}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}
NOT_BY_QWEN = ["lm_head", "visual", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]


def mxfp4(model):
    generator = torch.Generator().manual_seed(0)
    tensors = stacked(model.state_dict())
    dequantised = {}
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(0, 256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantised[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return Written(tensors, {"quant_method": "mxfp4", "modules_to_not_convert": left}, dequantised)


CHECKPOINTS = {
    "fp8 by block": (QWEN35, lambda model: fp8(model, [16, 16], ignored_layers=NOT_BY_QWEN)),
    "GPTQ of experts alone": (
        QWEN35,
        lambda model: gptq(
            compressed(model, group(r"re:.*\.experts\.", **INT4), scale_dtype=torch.float16),
            bits=4,
            group_size=16,
            sym=True,
            dynamic={"-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*visual.*": {}},
        ),
    ),
    "W4A16 of routers too": (
        QWEN35,
        lambda model: compressed(model, group(**INT4), ignore=["lm_head", "re:.*visual"]),
    ),
    "AWQ": ("qwen3 moe", lambda model: awq(model, 16, ["mlp.gate"])),
    "ModelOpt NVFP4": (
        "glm4 moe",
        lambda model: renamed(
            compressed(model, group(**NVFP4), ignore=["lm_head", "re:.*(gate$|self_attn)"]),
            {"quantization": {"quant_algo": "NVFP4", "ignore": ["lm_head", "*.self_attn*"]}},
            "hf_quant_config.json",
            weight_packed=("weight", torch.clone),
            weight_global_scale=("weight_scale_2", lambda scale: 1 / scale.squeeze()),
        ),
    ),
    "stacks in FP8 by channel": (
        "granite hybrid",
        lambda model: compressed(
            model,
            group(num_bits=8, type="float", strategy="channel"),
            ignore=["lm_head", "re:.*block_sparse_moe.router"],
        ),
    ),
    "stacks in fp8 with a block of both gate and up": (
        GEMMA_MOE,
        lambda model: fp8(
            model,
            [32, 16],
            ignored_layers=["vision_tower", "embed_vision", "router", "mlp", "self_attn"],
        ),
    ),
    "a table for each layer in W4A16": (
        "gemma4",
        lambda model: compressed(model, group("Linear", "Embedding", **INT4)),
    ),
    "MXFP4": ("gpt-oss", mxfp4),
}
# Columns must fall into groups of 16.
OTHER_SHAPES = {
    "gemma4": {"hidden_size_per_layer_input": 48, "head_dim": 16, "global_head_dim": 32}
}


@pytest.fixture(scope="module")
def written(family_model, tmp_path_factory):
    """Gives the 32-bit model's folder, and a copy of the checkpoint, which a test may damage."""

    @functools.cache
    def write(name):
        family, quantise = CHECKPOINTS[name]
        plain = family_model(family)
        if family in OTHER_SHAPES:
            fields = NEWER[family] | OTHER_SHAPES[family]
            plain = build_tiny_model(tmp_path_factory.mktemp("plain"), **fields)
        checkpoint = quantise(linear_modules(plain))
        checkpoint.tensors = stacked(checkpoint.tensors)
        checkpoint.dequantised = stacked(checkpoint.dequantised)
        return plain, checkpoint

    return lambda name: copy.deepcopy(write(name))


def saved(checkpoint, plain, folder):
    return checkpoint.save(linear_modules(plain), folder)


def changed(plain, folder, tensors):
    """A copy of a model. None takes a tensor out."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    merged = load_file(plain / "model.safetensors") | tensors
    kept = {name: t.contiguous().clone() for name, t in merged.items() if t is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def expected_logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]


def load(folder):
    with open_checkpoint(
        folder, split(as_stored(read_config(folder), folder), 1)[0], torch.float32
    ):
        pass


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_those_of_the_dequantised_weights(written, name, tmp_path, caplog):
    plain, checkpoint = written(name)
    assert checkpoint.dequantised.keys() <= load_file(plain / "model.safetensors").keys()
    expected = expected_logits(changed(plain, tmp_path / "dequantised", checkpoint.dequantised))
    folder = saved(checkpoint, plain, tmp_path)
    caplog.clear()
    for workers in (1, 2):
        actual = logits_on(workers, folder, REFERENCE)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert not caplog.messages
    [whole] = split(as_stored(read_config(folder), folder), 1)
    quantised = sum(whole.cuts[name].size for name in whole.cuts if whole.config.format_of(name))
    assert quantised == sum(tensor.numel() for tensor in checkpoint.dequantised.values())


def test_mxfp4_is_sized_from_the_config(written, tmp_path):
    plain, checkpoint = written("MXFP4")
    config = read_config(saved(checkpoint, plain, tmp_path))
    assert config.format_of(f"{EXPERTS}.5.up_proj.weight") == MXFP4
    assert with_quantisation(config, "mxfp4") == config
    in_files = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    scales = sum(t.numel() for name, t in checkpoint.tensors.items() if name.endswith("_scales"))
    assert split(config, 1)[0].weight_bytes(4) == in_files + scales  # which take 2 bytes in memory


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granite moe", {"intermediate_size": 64}),
        ("qwen3 moe", {"moe_intermediate_size": 32}),
        ("gpt-oss", {"intermediate_size": 64}),
        ("gpt-oss", {"intermediate_size": 32}),
    ],
)
def test_square_stacks_under_the_names_that_transformers_has_in_memory(family, fields, tmp_path):
    plain = build_tiny_model(tmp_path / "plain", **NEWER[family] | fields)
    tensors = AutoModelForCausalLM.from_pretrained(plain).state_dict()
    assert any(t.ndim == 3 and t.shape[1] == t.shape[2] for t in tensors.values())
    gone = dict.fromkeys(load_file(plain / "model.safetensors"))
    actual = logits_on(2, changed(plain, tmp_path / "stacked", gone | tensors), REFERENCE)
    torch.testing.assert_close(actual, expected_logits(plain), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "names", "warned"),
    [
        (QWEN35, ["mtp.fc.weight", "mtp.layers.0.mlp.experts.gate_up_proj"], False),
        ("glm4 moe", ["model.layers.2.enorm.weight", "model.layers.2.mlp.gate.weight"], False),
        ("glm4 moe", ["model.layers.2.mlp.gate.weight"], True),
        ("gemma4", ["model.layers.3.self_attn.k_norm.weight"], False),
        ("gemma4", ["model.layers.3.self_attn.sinks"], True),
    ],
)
def test_only_surprising_tensors_get_a_warning(
    family_model, family, names, warned, tmp_path, caplog
):
    folder = changed(family_model(family), tmp_path, dict.fromkeys(names, torch.ones(2, 4, 4)))
    load(folder)
    assert ("has no use for" in caplog.text) == warned


def test_a_router_s_scales_do_not_make_a_stray_side_file_count(family_model, tmp_path):
    folder = changed(family_model(GEMMA_MOE), tmp_path, {})
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    assert read_config(folder).quant_method is None


def test_only_matrices_and_biases_are_rounded_to_the_dtype(family_model):
    for family, name in (
        ("glm4 moe", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("granite hybrid", "model.layers.0.mamba.A_log"),
        ("gpt-oss", "model.layers.0.input_layernorm.weight"),
    ):
        folder = family_model(family)
        stored = load_file(folder / "model.safetensors")[name]
        with open_checkpoint(folder, split(read_config(folder), 1)[0], torch.bfloat16) as read:
            assert torch.equal(read(name, tuple(stored.shape)), stored)


@pytest.mark.parametrize(
    ("family", "flag", "left"),
    [
        (
            QWEN35,
            "int4",
            {
                "mlp.gate",
                "mlp.shared_expert_gate",
                "linear_attn.in_proj_a",
                "linear_attn.in_proj_b",
            },
        ),
        ("granite hybrid", "fp8", {"router.layer"}),
        ("gpt-oss", "int8", {"mlp.router"}),
        ("gemma4", "int8", {"model.per_layer_model_projection"}),
    ],
)
def test_the_flag_gives_all_workers_one_model_and_leaves_routers(family_model, family, flag, left):
    folder = family_model(family)
    config = with_quantisation(read_config(folder), flag)
    matrices = (name for name, cut in config.tensors().items() if len(cut.shape) == 2)
    plain = (name for name in matrices if not config.format_of(name))
    assert {".".join(name.split(".")[-3:-1]) for name in plain} == left
    alone = logits_on(1, folder, REFERENCE, flag)
    torch.testing.assert_close(logits_on(2, folder, REFERENCE, flag), alone, atol=2e-4, rtol=0)
    [exact], [rounded] = split(read_config(folder), 1), split(config, 1)
    with (
        open_checkpoint(folder, exact, torch.float32) as read_exact,
        open_checkpoint(folder, rounded, torch.float32) as read,
    ):
        for name in filter(config.format_of, exact.cuts):
            weight = read_exact(name, exact.cuts[name].shape)
            error = (read(name, weight.shape).dequantised() - weight).norm() / weight.norm()
            assert error < {"int8": 0.01, "fp8": 0.04, "int4": 0.12}[flag]


@pytest.mark.parametrize("family", NEWER)
def test_dummy_weights_give_logits_of_a_usual_size(family_model, family):
    logits = logits_on(1, family_model(family), REFERENCE, load_format="dummy")
    assert 0.5 < logits.std() < 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "AWQ",
            {f"{EXPERTS}.3.up_proj.{part}": None for part in ("qweight", "qzeros", "scales")}
            | {f"{EXPERTS}.3.up_proj.weight": torch.ones(48, 64)},
            r"must share a format, but .*3\.up_proj has weight stored as F32 .*0\.up_proj has qw",
        ),
        ("AWQ", {f"{EXPERTS}.0.up_proj.scales": None}, r"0\.up_proj .* has no scales"),
        ("MXFP4", {f"{EXPERTS}.down_proj_scales": None}, "down_proj .* has no weight_scale"),
        (
            "MXFP4",
            {f"{EXPERTS}.down_proj_scales": torch.ones(5, 64, 3, dtype=torch.uint8)},
            r"down_proj_blocks stacks 6 experts, but .*down_proj_scales has shape \(5, 64, 3\)",
        ),
        (
            "MXFP4",
            {f"{EXPERTS}.down_proj_{part}": None for part in ("blocks", "scales")},
            r"lack .*experts\.0\.down_proj\.weight",
        ),
    ],
)
def test_damaged_experts_are_named(written, tmp_path, name, changes, message):
    plain, checkpoint = written(name)
    tensors = checkpoint.tensors | changes
    checkpoint.tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(UserError, match=message):
        load(saved(checkpoint, plain, tmp_path))


def test_a_later_expert_s_values_are_checked_as_it_is_read(written, tmp_path):
    plain, checkpoint = written("GPTQ of experts alone")
    [name] = (name for name in checkpoint.tensors if name.endswith("0.mlp.experts.4.up_proj.g_idx"))
    checkpoint.tensors[name] = checkpoint.tensors[name].flip(0)
    with pytest.raises(UserError, match=r"experts\.4\.up_proj .* activation order"):
        logits_on(1, saved(checkpoint, plain, tmp_path), REFERENCE)


def test_a_transposed_stack_is_refused(family_model, tmp_path):
    plain = family_model("granite moe")
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    folder = changed(plain, tmp_path, {name: load_file(plain / "model.safetensors")[name].mT})
    with pytest.raises(
        UserError, match=r"down_proj.weight has shape \(112, 64\), but .* \(64, 112"
    ):
        load(folder)


def test_a_file_whose_tensors_are_not_aligned_is_read(family_model, tmp_path):
    """Early writers did not pad the header."""
    plain = family_model("granite moe")
    path = changed(plain, tmp_path, {}) / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes(
        (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :]
    )
    assert torch.equal(logits_on(1, tmp_path, REFERENCE), logits_on(1, plain, REFERENCE))


@pytest.mark.parametrize(
    ("quantisation", "quantised"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 6),
        ({"quant_method": "fp8", "ignored_layers": ["block_sparse_moe.input_linear"]}, 10),
        ({"quant_method": "gptq", "bits": 4, "modules_to_not_convert": ["experts"]}, 8),
        ({"config_groups": {"a": {"targets": ["GraniteMoeExperts"], "weights": {}}}}, 6),
        (
            {
                "config_groups": {"a": {"targets": ["Linear"], "weights": {}}},
                "ignore": ["lm_head", "model.layers.1.block_sparse_moe.experts"],
            },
            11,
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.0.block_sparse_moe.experts": {"quant_algo": "FP8"}
                },
            },
            3,
        ),
    ],
)
def test_a_config_may_name_a_stack_and_has_as_many_formats_for_any_number_of_experts(
    family_model, tmp_path, quantisation, quantised
):
    fields = json.loads((family_model("granite moe") / "config.json").read_text())
    fields |= {"num_local_experts": 512, "quantization_config": quantisation}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert len(read_config(tmp_path).formats) == quantised
