"""`--speculative-config`, as vLLM's users type it, and what it is refused with."""

import json
import shlex
import shutil

import pytest

from kvplane.app.cli.commands.calibrate import model_flags_of
from kvplane.app.cli.main import parse, run
from kvplane.app.processes.preparing import with_problems_of
from kvplane.common.errors import UserError
from kvplane.dataplane.drafting.options import SpeculativeConfig
from support.needs import REPOSITORY

DRAFTED = SpeculativeConfig(method="draft_model", model="org/small", num_speculative_tokens=3)
RECURRENT = {
    "model_type": "qwen3_5_text",
    "architectures": None,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}


def config_of(line):
    return parse(shlex.split(line)).model.options.speculative_config


def flag(**fields):
    return f"--speculative-config={json.dumps(fields)}"


@pytest.mark.parametrize(
    "line",
    [
        """serve m --speculative-config '{"model": "org/small", "num_speculative_tokens": 3}'""",
        "serve m -dp 2 --speculative_config.model org/small -sc.num_speculative_tokens=3",
        "node m --scheduler a:1 --spec-method draft_model --spec-model org/small --spec-tokens 3",
        """generate m hi -sc '{"model": "org/small", "num_speculative_tokens": 3, """
        """"draft_tensor_parallel_size": 1, "revision": null}'""",
        "run-batch --model m -i a -o b --config {yaml}",
    ],
)
def test_each_spelling_is_understood(line, tmp_path):
    yaml = tmp_path / "flags.yaml"
    yaml.write_text("speculative-config:\n  model: org/small\n  num_speculative_tokens: 3\n")
    assert config_of(line.replace("{yaml}", str(yaml))) == DRAFTED


@pytest.mark.parametrize(
    ("fields", "lookup"),
    [
        ({"method": "ngram"}, (2, 12)),
        ({"model": "[ngram]", "prompt_lookup_max": 1}, (1, 1)),
        ({"method": "suffix"}, (2, 12)),
        ({"prompt_lookup_min": 20}, (20, 20)),
    ],
)
def test_ngram_is_inferred_and_one_bound_moves_the_other(fields, lookup):
    config = SpeculativeConfig.of(fields)
    assert (config.method, config.prompt_lookup_min, config.prompt_lookup_max) == ("ngram", *lookup)


@pytest.mark.parametrize("fields", [{"prompt_lookup_min": 3}, {"model": "a", "revision": "b"}])
def test_it_is_passed_on_to_a_child_as_it_was_read(fields):
    settings = parse(["calibrate", "m", flag(**fields)])
    child = parse(["serve", "m", *model_flags_of(settings.model)])
    assert child.model.options.speculative_config == SpeculativeConfig.of(fields)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ('{"method": "eagle3", "model": "x"}', "the method eagle3 is not supported"),
        ('{"method": "mtp"}', "the method mtp is not supported"),
        ('{"method": "ngram", "disable_by_batch_size": 4}', "disable_by_batch_size: not supported"),
        ('{"model": "x", "prompt_lookup_max": 4}', "prompt_lookup_max: not supported"),
        ('{"method": "ngram", "model": "x"}', "needs no model"),
        ('{"method": "draft_model"}', "needs a model"),
        ('{"num_speculative_tokens": 3}', "no method and no model"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "from 1 to 64"),
        ('{"method": "ngram", "num_speculative_tokens": true}', "is true"),
        ('{"method": ["ngram"]}', "Give a text"),
        ('{"prompt_lookup_min": 5, "prompt_lookup_max": 4}', "above prompt_lookup_max"),
        ('{"model": "x", "draft_tensor_parallel_size": 2}', "can only be 1"),
        ('{"model": "x", "quantization": "bitsandbytes"}', "bitsandbytes is not supported"),
        ("ngram", "not a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(value, complaint):
    with pytest.raises(UserError, match=f"--speculative-config: .*{complaint}"):
        parse(["serve", "m", "--speculative-config", value])


def edited_copy(model, folder, file, change):
    shutil.copytree(model, folder)
    fields = json.loads((folder / file).read_text())
    change(fields)
    (folder / file).write_text(json.dumps(fields))
    return str(folder)


def problems(target, **fields):
    model = parse(["serve", str(target), flag(**fields)]).model
    return str(with_problems_of(model, None, UserError("none."))).removeprefix("none.")


def test_another_tokenizer_is_refused_but_not_other_added_tokens(tiny_model, tmp_path):
    def swap(fields):
        fields["model"]["vocab"] |= {"!": 5, '"': 4}

    def add(fields):
        fields["added_tokens"].append(fields["added_tokens"][0] | {"id": 320, "content": "<new>"})

    other = edited_copy(tiny_model, tmp_path / "other", "tokenizer.json", swap)
    assert "tokenizer is not the target's: token 4" in problems(tiny_model, model=other)
    assert not problems(
        tiny_model, model=edited_copy(tiny_model, tmp_path / "tuned", "tokenizer.json", add)
    )


def test_recurrent_state_is_refused_in_the_target_and_in_the_draft_model(tiny_model, tmp_path):
    hybrid = edited_copy(tiny_model, tmp_path / "a", "config.json", lambda it: it.update(RECURRENT))
    assert "recurrent state" in problems(hybrid, method="ngram")
    as_draft = problems(tiny_model, model=hybrid)
    assert f"The draft model {hybrid}" in as_draft
    assert "recurrent state" in as_draft


def test_fit_counts_the_draft_model_and_the_logits_of_drafts(capsys):
    def fit(model, *flags):
        assert run(["fit", str(model), "--memory", "1TiB", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    gemma = REPOSITORY / "examples/gemma-3-27b"
    llama = REPOSITORY / "examples/llama-3.3-70b"
    plain = fit(llama)
    ngram = fit(llama, flag(method="ngram"))
    drafted = fit(llama, flag(model=str(gemma), quantization="int4"))
    draft = fit(gemma, "--quantization", "int4")
    assert ngram["activation_bytes"] > plain["activation_bytes"]
    assert ngram == fit(llama, flag(method="ngram", num_speculative_tokens=64))
    assert ngram["block_bytes"] == plain["block_bytes"]
    assert drafted["weight_bytes"] == plain["weight_bytes"] + draft["weight_bytes"]
    assert drafted["block_bytes"] >= plain["block_bytes"] + 16 * draft["kv_bytes_per_token"]
    assert drafted["kv_blocks"] < ngram["kv_blocks"] < plain["kv_blocks"]
