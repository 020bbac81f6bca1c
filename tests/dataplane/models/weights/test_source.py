"""Finding a model's files, and what the user is told when they will not do."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvplane.app.cli.main import parse, run
from kvplane.app.processes.preparing import fetch, prepare
from kvplane.common.access import Access
from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.source import ModelSource, fetch_model
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.options import ModelOptions
from support.hub import COMMIT, hub_serving
from support.tiny_model import build_tiny_llama


@pytest.fixture(scope="module")
def original(tmp_path_factory) -> Path:
    return build_tiny_llama(tmp_path_factory.mktemp("model"), max_shard_size="200KB")


@pytest.fixture
def folder(original, tmp_path) -> Path:
    return shutil.copytree(original, tmp_path / "model")


def edit(path: Path, **fields) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def first_shard(folder: Path) -> Path:
    return min(folder.glob("*.safetensors"))


def test_a_folder_has_no_revision(folder):
    assert fetch_model(str(folder)) == ModelSource(folder.resolve(), "", folder.resolve())


def test_fetching_needs_neither_torch_nor_transformers(folder):
    script = (
        "import sys; from kvplane.dataplane.models.weights.source import fetch_model;"
        "fetch_model(sys.argv[1]); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


def test_end_tokens_come_from_both_configs(folder):
    edit(folder / "generation_config.json", eos_token_id=[7, 9])
    assert read_config(folder).eos_token_ids == {0, 7, 9}


def test_yarn_lengthens_the_context(folder):
    edit(folder / "config.json", rope_scaling={"rope_type": "yarn", "factor": 4})
    assert read_config(folder).longest_context == 4 * 512


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LM.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification is not"),
        ({"quantization_config": {"quant_method": "hqq"}}, "method hqq is not supported.*awq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic.*llama3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma2", "architectures": None}, "gemma2 is not.*Qwen3.*Gemma3"),
        ({"model_type": "mistral", "architectures": None, "layer_types": ["a"]}, "1 entries for 2"),
        (
            {"model_type": "qwen3", "architectures": None, "layer_types": ["linear_attention"] * 2},
            "layer type linear_attention is not.*sliding_attention",
        ),
        (
            {"model_type": "gemma3_text", "architectures": None, "attn_logit_softcapping": 30},
            "attn_logit_softcapping is not",
        ),
        ({"num_hidden_layers": "2"}, "not valid.*num_hidden_layers"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"num_key_value_heads": 3}, "4 query heads and 3 KV heads"),
        ({"hidden_size": None}, "missing required field `hidden_size`"),
        ({"vocab_size": "many"}, "not valid.*vocab_size"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, fields, message):
    edit(folder / "config.json", **fields)
    with pytest.raises(UserError, match=message):
        fetch_model(str(folder), options=ModelOptions(model_impl="kvplane"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "There is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read.*config.json"),
        (lambda folder: first_shard(folder).unlink(), "shard model-00001.* is missing"),
        (lambda folder: os.truncate(first_shard(folder), 50_000), "truncated.*50,000 bytes"),
        (lambda folder: next(folder.glob("*.index.json")).unlink(), "Only safetensors"),
        (
            lambda folder: edit(next(folder.glob("*.index.json")), weight_map={"a": "../b"}),
            "in its own folder",
        ),
    ],
)
def test_a_damaged_folder_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        fetch_model(str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"num_hidden_layers": 3}, r"lack model\.layers\.2"), ({"vocab_size": 300}, r"\(300, 64\)")],
)
def test_weights_that_do_not_fit_the_config_are_refused(folder, fields, message):
    edit(folder / "config.json", **fields)
    with pytest.raises(UserError, match=message):
        ModelRunner(folder)


def test_integer_weights_are_refused(folder):
    tensors = {name: t.to(torch.int8) for name, t in load_file(first_shard(folder)).items()}
    save_file(tensors, first_shard(folder))
    with pytest.raises(UserError, match="stored as I8"):
        ModelRunner(folder)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with hub_serving(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


def test_only_needed_files_are_downloaded_and_the_cache_then_suffices(hub, folder):
    needed = {path.name for path in folder.iterdir()}
    (folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "modeling.py", "other.safetensors", "onnx/config.json"):
        (folder / name).write_text("not needed")
    source = fetch_model("owner/model")
    assert (source.revision, hub.served) == (COMMIT, needed)
    hub.shutdown()
    hub.server_close()
    assert fetch_model("owner/model") == source
    with pytest.raises(UserError, match="cannot be downloaded"):
        fetch_model("owner/other")


def test_the_flags_choose_the_token_the_cache_and_the_tokenizer(hub, folder, tmp_path):
    flags = ["--hf-token", "let-in", "--download-dir", str(tmp_path / "chosen")]
    source = fetch(parse(["serve", str(folder), "--tokenizer", "owner/gated", *flags]).model)
    assert source.folder == folder
    assert source.tokenizer_folder.is_relative_to(tmp_path / "chosen")
    assert hub.served == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }


def test_dummy_weights_are_not_downloaded(hub):
    source = fetch_model("owner/model", options=ModelOptions(load_format="dummy"))
    assert source.revision == "dummy"
    assert "tokenizer.json" in hub.served
    assert not any(name.endswith(".safetensors") for name in hub.served)


def test_fit_downloads_only_the_config(hub, capsys):
    assert run(["fit", "owner/model", "--memory", "1GiB"]) == 0
    assert "max_model_len  512" in capsys.readouterr().out
    assert hub.served == {"config.json"}


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, folder):
    edit(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 3})
    with pytest.raises(UserError, match="gptq"):
        fetch_model("owner/model")
    assert not any(name.endswith(".safetensors") for name in hub.served)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_bad_tokenizer_is_refused_before_the_weights_download(hub, folder, damage):
    damage(folder / "tokenizer.json")
    with pytest.raises(UserError, match="--tokenizer"):
        fetch_model("owner/model")
    assert not any(name.endswith(".safetensors") for name in hub.served)


def test_additional_chat_templates_are_downloaded(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert (fetch_model("owner/model").folder / "additional_chat_templates/tool_use.jinja").exists()


def test_one_message_has_all_that_is_wrong_with_the_flags_and_the_model(hub, folder, capsys):
    edit(
        folder / "config.json",
        hidden_act="relu",
        rope_scaling={"type": "dynamic"},
        quantization_config={"quant_method": "hqq"},
    )
    (folder / "tokenizer.json").unlink()
    line = "serve --lora-modules some/adapter owner/model --enable-lora --kv-cache-dtype nvfp4"
    assert run(line.split()) == 2
    [message] = [line for line in capsys.readouterr().err.splitlines() if "kvplane:" in line]
    for part in ("--enable-lora", "nvfp4", "relu", "dynamic", "hqq", "has no tokenizer"):
        assert part in message
    assert not any(name.endswith(".safetensors") for name in hub.served)


def test_a_missing_chat_template_is_told_before_the_weights_download(hub, tmp_path):
    line = "serve owner/model --chat-template examples/tools.jinja --max-model-len 1M -tp 5"
    with pytest.raises(UserError, match=r"tools\.jinja.*--tensor-parallel-size.*--max-model-len"):
        prepare(parse(line.split()), scheduler="", access=Access(), spool=tmp_path)
    assert not any(name.endswith(".safetensors") for name in hub.served)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("owner/typo", None, "does not offer it.*spelling"),
        ("owner/gated", None, "is gated.*HF_TOKEN"),
        ("owner/model", "typo", "no revision typo"),
        ("models/of/mine", None, "neither a folder nor a hub name"),
        ("", None, "neither a folder nor a hub name"),
    ],
)
def test_a_name_that_the_hub_refuses_is_explained(model, revision, message):
    with pytest.raises(UserError, match=message):
        fetch_model(model, revision)
