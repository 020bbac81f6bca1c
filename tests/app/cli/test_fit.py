"""`kvplane fit`"""

import json
import shutil
import subprocess
import sys

import pytest

from kvplane.app.cli.commands.calibrate import model_flags_of
from kvplane.app.cli.main import parse, run
from kvplane.app.settings.kinds import SIZE
from support.needs import REPOSITORY

GEMMA_27B = REPOSITORY / "examples/gemma-3-27b"
LLAMA_70B = REPOSITORY / "examples/llama-3.3-70b"
QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "max_position_embeddings": 32_768,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


@pytest.fixture
def llama():
    return LLAMA_70B


@pytest.fixture
def fit(capsys):
    def report(*arguments):
        assert run(["fit", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_windows_fit_about_four_times_the_long_requests_of_gemma_3(fit):
    report = fit(GEMMA_27B, "--memory", "80GiB", "-tp", 4, "--request-tokens", 32_000)
    [row] = report["requests"]
    # One full group of 2,000 blocks, and six that hold a window, a chunk and one block more.
    assert row["blocks"] == 2000 + 6 * ((1024 + 2048) // 16 + 1)
    assert report["kv_bytes_per_token"] == 62 * 2 * (16 // 4) * 128 * 2
    assert (row["fit"], row["fit_without_windows"]) == (59, 15)


def test_a_hybrid_counts_its_state_for_every_request(fit, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_3_5))
    line = tmp_path, "--memory", "80GiB", "--request-tokens", 1024
    report = fit(*line)
    state_bytes = 24 * 4 * (32 * 128 * 128 + 3 * (2 * 16 + 32) * 128)
    assert report["block_bytes"] == 16 * report["kv_bytes_per_token"] == 16 * 8 * 2 * 4 * 256 * 2
    assert report["state_blocks"] == -(-state_bytes // report["block_bytes"]) == 101
    [row] = report["requests"]
    assert (row["blocks"], row["fit"]) == (101 + 64, report["kv_blocks"] // 165)
    assert run(["fit", *map(str, line)]) == 0
    words = capsys.readouterr().out
    assert "8 layers of full attention and 24 recurrent layers" in words
    assert "50.5 MiB for each request, in 101 blocks" in words


def test_the_parts_fill_the_memory(fit, llama):
    report = fit(llama, "--memory", "80GiB", "-tp", 2, "--gpu-memory-utilization", 0.95)
    assert round(report["parameters"] / 1e9, 2) == 70.55
    assert report["weight_bytes"] == pytest.approx(report["parameters"] * 2 / 2, rel=1e-4)
    left = 76 * 2**30 - report["weight_bytes"] - report["activation_bytes"]
    assert report["kv_blocks"] == left // (16 * 80 * 2 * 4 * 128 * 2)
    assert report["max_model_len"] == 16 * report["kv_blocks"] < 131_072
    assert [row["fit"] for row in report["requests"]][-1] == 1


def test_ranks_beyond_the_kv_heads_save_no_kv(fit, llama):
    sizes = [fit(llama, "--memory", "80GiB", "-tp", n)["kv_bytes_per_token"] for n in (4, 8, 16)]
    assert sizes == [81_920, 40_960, 40_960]


def test_an_fp8_cache_doubles_the_pool(fit, llama):
    line = llama, "--memory", "80GiB", "-tp", 4
    wide = fit(*line)
    narrow = fit(*line, "--kv-cache-dtype", "fp8")
    assert (wide["kv_cache_dtype"], narrow["kv_cache_dtype"]) == ("bfloat16", "fp8")
    assert narrow["kv_blocks"] // 2 == wide["kv_blocks"]


@pytest.mark.parametrize(
    ("line", "bits", "kv_dtype", "longest"),
    [
        ("-fp8 --memory 141GB", 8.24, "fp8", 131_072),
        (" -q fp8 --kv-cache-dtype fp8 --memory 141GB", 8.02, "fp8", 131_072),
        ("-awq --memory 80GB", 4.54, "float16", 65_536),
        (" -q int4 --memory 80GB", 4.62, "bfloat16", 65_536),
    ],
)
def test_a_quantised_70b_fits_on_one_gpu(fit, line, bits, kv_dtype, longest):
    suffix, *flags = line.split(" ")
    report = fit(f"{LLAMA_70B}{suffix}", *flags)
    assert round(8 * report["weight_bytes"] / report["parameters"], 2) == bits
    assert sum(report["formats"].values()) == report["parameters"] - 161 * 8192  # of the norms
    assert report["kv_cache_dtype"] == kv_dtype
    assert report["max_model_len"] >= longest


def test_overrides_reach_the_config(fit, llama):
    yarn = json.dumps({"rope_scaling": {"rope_type": "yarn", "factor": 2}})
    assert fit(llama, "--memory", "1TiB", "--hf-overrides", yarn)["max_model_len"] == 262_144
    short = json.dumps({"text_config": {"max_position_embeddings": 1000}})
    assert fit(GEMMA_27B, "--memory", "1TiB", "--hf-overrides", short)["max_model_len"] == 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 80GiB", "weights take 131.4 GiB"),
        ("--memory 80GiB", "or --tensor-parallel-size 2, or --quantization fp8."),
        ("--memory 80", "Of 80 bytes"),
        (
            "--memory 80GiB -tp 2 --max-model-len 100000",
            "size 3, or --quantization fp8, or --max-model-len ",
        ),
        ("--memory 1TiB --request-tokens 200000", "context is 131072 tokens"),
        ("--memory 1TiB -tp 64 --block-size 200000", "--block-size is 200000"),
        ("--memory lots", "not a size, such as 80GiB"),
        ("--memory 1TiB --gpu-memory-utilization 90", "such as 0.9"),
        ("--memory 1TiB --hf-overrides [1]", "not a JSON object"),
        ('--memory 1TiB --hf-overrides {"vocab_size":0}', "Check --hf-overrides"),
    ],
)
def test_what_cannot_work_is_explained(llama, capsys, flags, message):
    assert run(["fit", str(llama), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_mistake_in_the_flags_asks_for_no_weights(llama, capsys):
    assert run(["fit", str(llama), "--memory", "80GiB", "-q", "bitsandbytes"]) == 2
    message = capsys.readouterr().err
    assert "bitsandbytes" in message
    assert "safetensors" not in message


def test_a_gguf_file_beside_safetensors_needs_no_node_extra(fit, llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    folder = shutil.copytree(llama, tmp_path / "model")
    for name in ("model.safetensors.index.json", "model-Q4_0.gguf"):
        (folder / name).touch()
    assert fit(folder, "--memory", "1TiB") == fit(llama, "--memory", "1TiB")


@pytest.mark.parametrize(
    ("line", "page"),
    [
        ("fit examples/gemma-3-27b --memory 80GiB", "docs/models.md"),
        (
            "fit examples/llama-3.3-70b-fp8 --memory 141GB --request-tokens 4096",
            "docs/quantisation.md",
        ),
    ],
)
def test_the_manual_shows_the_output_and_no_model_library_is_needed(line, page):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None, "
        "safetensors=None); from kvplane.app.cli.main import main; main()"
    )
    command = line.split()
    output = subprocess.check_output([sys.executable, "-c", script, *command], cwd=REPOSITORY)
    shown = f"$ kvplane {line}\n{output.decode()}```"
    assert shown in (REPOSITORY / page).read_text()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GiB", 80 * 2**30),
        ("80 gib", 80 * 2**30),
        ("80Gi", 80 * 2**30),
        ("80GB", 80 * 10**9),
        ("1.5G", 3 * 2**29),
        ("1.5g", 15 * 10**8),
        ("81559MiB", 81_559 * 2**20),
        ("4096", 4096),
    ],
)
def test_sizes(text, size):
    assert SIZE.read(text) == size


def test_flags_can_be_passed_on_but_for_the_token():
    flags = ["-tp", "2", "--enforce-eager", "--hf-overrides", '{"a": 1}', "--dtype", "half"]
    passed_on = model_flags_of(parse(["calibrate", "m", *flags, "--hf-token", "secret"]).model)
    assert parse(["calibrate", "m", *passed_on]) == parse(["calibrate", "m", *flags])


def test_a_model_that_runs_through_transformers_is_sized_from_its_config(fit, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 2}')
    report = fit(tmp_path, "--memory", "8GiB")
    layer = 12 * 768**2 + 13 * 768
    assert report["parameters"] == (50_257 + 1024 + 2) * 768 + 2 * layer
    assert report["kv_bytes_per_token"] == 2 * 2 * 768 * 4
    assert report["max_model_len"] == 1024


def test_a_worker_that_copies_the_one_head_of_the_full_layers_counts_it_whole(tmp_path, capsys):
    gemma_12b = {
        "model_type": "gemma4_unified_text",
        "dtype": "bfloat16",
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    }
    (tmp_path / "config.json").write_text(json.dumps(gemma_12b))
    assert run(["fit", str(tmp_path), "--memory", "24GiB", "-tp", "4"]) == 0
    assert "96.0 KiB in bfloat16, and 16.0 KiB behind the window" in capsys.readouterr().out


def test_a_tower_counts_unless_images_are_off(fit, capsys, tmp_path):
    config = json.loads((GEMMA_27B / "config.json").read_text())
    config["vision_config"] = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "image_size": 896,
        "patch_size": 14,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 896, "width": 896}}')
    text = fit(GEMMA_27B, "--memory", "80GiB")
    assert fit(tmp_path, "--memory", "80GiB", "--language-model-only") == text
    seeing = fit(tmp_path, "--memory", "80GiB")
    lost = (text["kv_blocks"] - seeing["kv_blocks"]) * text["block_bytes"]
    assert seeing["encoder_bytes"] == pytest.approx(lost, rel=0.01)
    larger = fit(tmp_path, "--memory", "80GiB", "--encoder-cache-size", 16_384 + 1000)
    assert larger["encoder_bytes"] - seeing["encoder_bytes"] == 1000 * 5376 * 2
    assert run(["fit", str(tmp_path), "--memory", "80GiB"]) == 0
    assert "a tower of about 423 million parameters" in capsys.readouterr().out
    assert run(["fit", str(tmp_path), "--memory", "60GiB"]) == 2
    assert "--language-model-only" in capsys.readouterr().err
