"""Each weight's format follows from the configs alone, and all else is refused by name."""

import json

import pytest

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.formats import NVFP4, Code, Format, Offset

LLAMA = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
FP8 = {"quant_method": "fp8"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def compressed(fields=(), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    return config | dict(fields)


@pytest.fixture
def config_of(tmp_path):
    def read(quantisation=None, key="quantization_config", **fields):
        if key.endswith(".json"):
            (tmp_path / key).write_text(json.dumps(quantisation))
        else:
            fields[key] = quantisation
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return read_config(tmp_path)

    return read


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "method bitsandbytes is not supported"),
        ({"load_in_4bit": True}, "method bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "of MLX"),
        ({"quant_method": "auto-round"}, "auto-round"),
        (AWQ | {"version": "gemv"}, "version gemv"),
        (AWQ | {"group_size": 24}, "groups of 24"),
        (AWQ | {"group_size": 0}, "groups of 0"),
        ({"quant_method": "gptq"}, "not valid.*gptq.*`bits`"),
        (GPTQ | {"bits": 3}, "gptq with weights of 3 bits"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"dynamic": {".*up_proj": {"desc_act": True}}}, "desc_act"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not valid"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128]}, "not valid.*weight_block_size"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(num_bits=2), "2 bits"),
        (compressed(num_bits=6, type="float"), "float6"),
        (compressed(num_bits=4, group_size=128, actorder="group"), "activation order"),
        (compressed({"format": "marlin-24"}), "marlin-24"),
        (compressed({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24"),
        (compressed({"transform_config": {"config_groups": {"u": {}}}}), "rotations"),
        ("awq", "not valid"),
    ],
)
def test_what_is_not_supported_is_named(config_of, quantisation, message):
    with pytest.raises(UserError, match=message):
        config_of(quantisation)


@pytest.mark.parametrize(
    ("quantisation", "key", "quantised"),
    [
        (FP8 | {"modules_to_not_convert": ["model.layers.1", "mlp.gate"]}, None, 77),
        (FP8 | {"ignored_layers": ["down_proj"], "weight_block_size": None}, None, 72),
        (MODELOPT | {"ignore": ["lm_head", "model.layers.1.*"]}, None, 77),
        ({"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json", 84),
        (MODELOPT | {"ignore": []}, None, 85),
        (GPTQ | {"desc_act": True, "static_groups": True, "lm_head": True}, None, 85),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"]]}, None, 24),
        ({"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "quant_config.json", 84),
        (compressed(type="float"), "compression_config", 84),
        (compressed({"config_groups": None, "format": "dense"}), None, 0),
        ({"sparsity_config": {"format": "dense"}}, "compression_config", 0),
        ({"quantization_config": compressed({"quant_method": "sparseml"})}, None, 84),
        (compressed({"format": "fakequant"}, num_bits=4, group_size=32), None, 84),
    ],
)
def test_the_spellings_of_published_configs(config_of, quantisation, key, quantised):
    assert len(config_of(quantisation, key or "quantization_config").formats) == quantised


@pytest.mark.parametrize("least", [{"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}])
def test_what_is_left_out_is_as_transformers_has_it(config_of, least):
    assert set(config_of(least).formats.values()) == {
        Format(Code.INT4, 128, "float16", offset=Offset.ZERO_POINT)
    }


def test_modelopt_may_give_each_layer_its_algorithm(config_of):
    layers = {"lm_head": {"quant_algo": "FP8"}, "model.layers.3.mlp.down_proj": MODELOPT}
    fields = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    config = config_of(
        {"quantization": fields | {"quantized_layers": layers}}, "hf_quant_config.json"
    )
    assert config.fp8_kv
    assert config.formats == {
        "model.layers.3.mlp.down_proj.weight": NVFP4,
        "lm_head.weight": Format(Code.FP8),
    }


@pytest.mark.parametrize(
    ("quantisation", "accepted", "refused"),
    [
        (AWQ, "awq awq_marlin int4", "gptq fp8 int8"),
        (GPTQ, "gptq gptq_marlin marlin", "awq_marlin gguf"),
        (compressed(type="float"), "compressed-tensors fp8", "modelopt int4"),
        (MODELOPT, "modelopt modelopt_fp4", "fp8 int4"),
        (None, "", "awq compressed-tensors gguf"),
    ],
)
def test_the_flag_may_name_what_the_checkpoint_is(config_of, quantisation, accepted, refused):
    config = config_of(quantisation)
    for name in accepted.split():
        assert with_quantisation(config, name) == config
    for name in refused.split():
        with pytest.raises(SettingsError, match=f"--quantization is {name}, but the checkpoint is"):
            with_quantisation(config, name)


def test_workers_cut_the_mlp_between_groups(config_of):
    shards = split(config_of(AWQ), 4)
    assert [len(shard.config.layers[0].mlp.inner) for shard in shards] == [128, 256, 128, 192]
    groups = {name.split(".")[-2]: format.group for name, format in shards[1].formats.items()}
    assert (groups["down_proj"], groups["o_proj"]) == (128, 64)


def test_a_cut_that_no_format_allows_is_refused(config_of):
    with pytest.raises(SettingsError, match=r"size 4 would cut .*o_proj.weight at column 24"):
        split(config_of(AWQ, head_dim=24), 4)
