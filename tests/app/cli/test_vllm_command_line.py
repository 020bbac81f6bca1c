import json
import re
import shlex

import pytest

from kvplane.app.cli import main
from kvplane.app.settings import vllm
from kvplane.common.errors import UserError
from support.flags import COMMANDS, flags_of
from support.needs import REPOSITORY

MANUAL = (REPOSITORY / "docs/migrating-from-vllm.md").read_text


def serve(line):
    return flags_of(["serve", *shlex.split(line)])


def test_a_typical_line_is_understood():
    args = serve(
        "--model org/m --host 0.0.0.0 --port=8001 -tp 2 --max_model_len 32K --dtype bfloat16 "
        "--gpu-memory-utilization 0.95 --max-num-batched-tokens 8.5k --api-key a b -pp 1 -O3 "
        "--trust-remote-code --enable-chunked-prefill --no-enable-prefix-caching --enforce-eager "
        "--enable-auto-tool-choice --tool-call-parser hermes --kv-cache-dtype auto --seed 0 "
        "--no-enable-log-requests --disable-log-stats --compilation_config.mode 3 -cc.mode=3 "
        """--limit-mm-per-prompt '{"image": 0}' --served-model-name one two --swap-space 4"""
    )
    assert (args.model, args.port, args.tensor_parallel_size) == ("org/m", 8001, 2)
    assert (args.max_model_len, args.max_num_batched_tokens) == (32768, 8500)
    assert (args.api_key, args.served_model_name) == (("a", "b"), ("one", "two"))
    assert (args.enable_prefix_caching, args.enable_log_requests) == (False, False)


@pytest.mark.parametrize(("text", "value"), [("32k", 32000), ("-1", None), ("auto", None)])
def test_max_model_len_is_spelt_as_in_vllm(text, value):
    assert serve(f"m --max-model-len {text}").max_model_len == value


def test_one_message_lists_all_that_is_not_supported(tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("reasoning-parser: hy_v3\nload-format: pt")
    with pytest.raises(UserError) as refusal:
        serve(
            """--pooler-config='{"normalize": true}' --model m -q bitsandbytes """
            "--kv-cache-dtype fp8_e5m2 --tool-call-parser pythonic --enable-lora -pp 2 "
            "--hf-overrides.a 1 --hf-overrides {} "
            f"--config {config}"
        )
    listed = str(refusal.value).removeprefix("not supported: ").split("; ")
    assert [item.split()[0] for item in listed] == [
        *("--pooler-config", "--enable-lora", "--hf-overrides.a"),
        *("--quantization", "--kv-cache-dtype", "--tool-call-parser", "--pipeline-parallel-size"),
        *("--reasoning-parser", "--load-format"),
    ]
    assert "--kv-cache-dtype fp8_e5m2 (choose from auto, fp8, " in str(refusal.value)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}


@pytest.mark.parametrize(
    ("flags", "longest"),
    [
        (f"--enable-reasoning --rope-scaling '{json.dumps(YARN)}' --max-model-len 128K", 131072),
        ("--hf-overrides.rope_scaling.type yarn --hf_overrides.rope_scaling.factor=2", 81920),
        (
            "--tokenizer_mode mistral --config_format mistral --load_format mistral "
            "--tool-call-parser mistral --enable-auto-tool-choice --limit_mm_per_prompt image=10",
            40960,
        ),
        (
            "--host 0.0.0.0 --port 8000 --seed 42 -tp 2 --disable-log-requests --async-scheduling "
            "--distributed-executor-backend ray --no-enable-prefix-caching --max-model-len 9216",
            9216,
        ),
        (
            "--mm-encoder-tp-mode data --mm-processor-cache-type shm --enable-expert-parallel "
            "--kernel-config.enable_flashinfer_autotune=False --attention_config.backend TRITON "
            "--cudagraph-capture-sizes 1 2 4 --no-disable-hybrid-kv-cache-manager",
            40960,
        ),
    ],
    ids=["rope-scaling", "dotted", "mistral", "server", "tuning"],
)
def test_a_recipe_gets_past_the_flags_and_fit(flags, longest, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    assert serve(f"m {flags}").model == "m"
    assert main.run(["fit", str(tmp_path), *shlex.split(flags), "--memory=80GiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["max_model_len"] == longest


def test_fit_does_not_pass_over_a_flag_that_sets_the_pool():
    with pytest.raises(UserError, match="not supported: --kv-blocks"):
        flags_of(["fit", "m", "--memory", "1GiB", "--kv-blocks", "8"])


def test_the_model_may_follow_one_served_name():
    args = serve("--served-model-name tiny org/m")
    assert (args.model, args.served_model_name) == ("org/m", ("tiny",))


def test_grpc_takes_the_port():
    args = serve("m --grpc --port 9000 --kv-events-config {}")
    assert (args.grpc_port, args.port) == (9000, 0)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--served-model-name tiny", "There is no MODEL"),
        ("m --grpc --grpc-port 1", "Keep one"),
        ("m --kv-events-config {}", "never over ZeroMQ"),
        ("--enable-prefix-caching false --model m", "unrecognized arguments: false"),
        ("m --max-model-len 1.5", "not a whole number"),
        ("m --enable-lora --port x", "not supported: --enable-lora. Also, argument --port"),
    ],
)
def test_what_would_mislead_is_refused(line, complaint):
    with pytest.raises(UserError, match=complaint):
        serve(line)


def test_the_manual_is_true_to_the_parser():
    named = set(re.findall(r"`(--[\w.-]+)", MANUAL()))
    tables = *vllm.NO_EFFECT_VALUES, *vllm.NO_EFFECT_AT
    assert {
        *vllm.NO_EFFECT_SWITCHES,
        *vllm.NO_EFFECT_LISTS,
        *(names[0] for names in tables),
    } <= named
    same = MANUAL().partition("### The same")[2].partition("###")[0]
    assert set(re.findall(r"`(--[\w-]+)", same)) - COMMANDS["serve"].spellings().keys() == set()
