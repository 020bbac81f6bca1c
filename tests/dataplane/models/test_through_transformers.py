"""Models that run through transformers, and those that must not. `make census` tries them all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from kvplane.common.errors import UserError
from kvplane.dataplane.models.gguf.table import write_table
from kvplane.dataplane.models.implementation import config_for
from kvplane.dataplane.models.transformers_backend import describing
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.interface import Batch
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.worker import Worker
from support.any_architecture import (
    PROMPTS,
    WINDOW,
    build,
    largest_error,
    run_batched_chunked_and_cached,
    submit,
    tiny_config,
    world_of,
)
from support.world import output_of

TWO_LAYERS = {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """From a model type to its folder and its model."""
    models = {}

    def of(model_type):
        if model_type not in models:
            folder = tmp_path_factory.mktemp(model_type)
            models[model_type] = folder, build(folder, model_type, **TWO_LAYERS)
        return models[model_type]

    return of


def start(folder, **options):
    return ModelRunner(folder, device="cpu", **options)


@pytest.mark.parametrize(
    ("model_type", "windows", "attention"),
    [
        ("gpt2", (0,), "cpu kernels"),  # learned positions
        ("gemma2", (0, WINDOW), "reference"),  # capped scores and logits
        ("deepseek_v3", (0,), "cpu kernels"),  # values narrower than keys, and experts
        ("gpt_oss", (0, WINDOW), "cpu kernels"),  # sinks
    ],
)
def test_logits_are_those_of_plain_runs(built, caplog, model_type, windows, attention):
    folder, model = built(model_type)
    world = world_of(folder, {"model_impl": "transformers"})
    run_batched_chunked_and_cached(world)
    assert largest_error(model, world) < 1e-4
    assert world.model.footprint.windows == windows
    assert f"transformers, with attention on {attention}" in world.model.description
    assert "runs through transformers, which is slower" in caplog.text


def test_a_request_goes_on_after_it_was_swapped_out(built):
    folder, model = built("gemma2")
    world = world_of(folder, max_num_seqs=1, swap_blocks=50, prefix_caching=False)
    victim = submit(world, PROMPTS[1], priority=1)
    while not output_of(victim):
        world.step()
    submit(world, PROMPTS[2], tokens=1)
    world.drain()
    assert victim.swaps == 1
    assert largest_error(model, world) < 1e-4


def test_a_step_reads_drawn_tokens_and_scores_any_of_its_own(built):
    folder, model = built("gpt2")
    worker = Worker(folder, ModelOptions(device="cpu"), block_size=16, index=0)
    worker.load()
    worker.allocate(1)
    batch = Batch(scored=[0, 2])
    batch.add([5, 6, -2], start=0, table=[0], sampling=None)
    logits = worker.logits(batch, drawn=torch.tensor([8, 9]))
    torch.testing.assert_close(logits, model(torch.tensor([[5, 6, 9]])).logits[0, [0, 2]])


def test_the_trial_passes_in_bfloat16_and_the_cache_may_be_fp8(built):
    runner = start(built("deepseek_v3")[0], dtype="bfloat16", kv_cache_dtype="fp8")
    assert "bfloat16 with FP8 KV, transformers" in runner.description


def test_one_of_our_families_falls_back_for_a_trait_that_we_lack(built):
    folder, _ = built("llama")
    assert "transformers" not in start(folder).description
    assert "transformers" in start(folder, hf_overrides={"hidden_act": "relu"}).description
    for name in ("kvplane", "vllm"):
        with pytest.raises(UserError, match=r"activation relu is not.*leave out --model-impl"):
            start(folder, hf_overrides={"hidden_act": "relu"}, model_impl=name)


def test_longrope_runs_as_far_as_its_keys_stay_valid(built, caplog):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    overrides = {
        "original_max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors},
    }
    assert start(built("phi3")[0], hf_overrides=overrides).max_position_embeddings == 128
    assert "context is cut to 128 tokens" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("llama4_text", {}, "layers of the type chunked_attention"),
        ("lfm2", {}, "layers of the type conv"),
        ("bloom", {}, "does not use transformers' interface"),
        ("doge", {}, "reads or changes attention's mask"),
        ("moshi", {}, f"cache has a window of {WINDOW}, which none of its masks has"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "another architecture"),
        ("gpt2", {"quantization_config": {"quant_method": "fp8"}}, "weights are quantised"),
    ],
)
def test_a_config_alone_refuses_what_cannot_be_right(tmp_path, model_type, fields, reason):
    tiny_config(model_type).save_pretrained(tmp_path)
    options = ModelOptions(model_impl="transformers", hf_overrides=fields)
    with pytest.raises(UserError, match=f"cannot run through transformers: it.*{reason}"):
        config_for(tmp_path, options)


def test_llama_4_is_refused_for_chunks_that_no_trial_reaches(tmp_path, monkeypatch):
    monkeypatch.setattr(describing, "require_only_attention", lambda config: None)
    long = {"attention_chunk_size": 8192, "max_position_embeddings": 131_072}
    tiny_config("llama4_text", **long).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="neither causal nor causal within a sliding window"):
        config_for(tmp_path, ModelOptions())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_llama_4s_temperature_at_far_positions(tmp_path, dtype):
    long = {"floor_scale": 8192, "max_position_embeddings": 16_384, "attention_chunk_size": None}
    layers = {"no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2}
    build(tmp_path, "llama4_text", **TWO_LAYERS, **long, **layers)
    with pytest.raises(UserError, match=r"16,384 tokens long: the queries of model\.layers\.1"):
        start(tmp_path, dtype=dtype)


def test_the_trial_finds_a_hybrid_that_does_not_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(describing, "require_only_attention", lambda config: None)
    build(tmp_path, "lfm2")
    with pytest.raises(UserError, match=r"plain runs: the output of model\.layers\.0 by"):
        start(tmp_path, dtype="bfloat16")


def test_the_trial_finds_a_small_fault_of_attention_in_bfloat16(built, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def sharper(*parts, scaling, **arguments):
        return eager(*parts, scaling=1.05 * scaling, **arguments)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    with pytest.raises(UserError, match=r"the attention of model\.layers\.0\.self_attn by"):
        start(built("llama")[0], model_impl="transformers", dtype="bfloat16")


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"quantization": "int8"}, "--quantization"),
        ({"kernels": "cuda"}, "--kernels cuda"),
    ],
)
def test_flags_that_need_our_own_model_are_refused(built, options, flag):
    with pytest.raises(UserError, match=f"through transformers, where {flag} is not supported"):
        config_for(built("gpt2")[0], ModelOptions(**options))


def test_a_gguf_file_is_refused(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    write_table(tmp_path, {})
    with pytest.raises(UserError, match="through transformers: it is a GGUF file"):
        config_for(tmp_path, ModelOptions(model_impl="transformers"))


def test_no_code_of_the_repository_is_run(built, tmp_path):
    folder = shutil.copytree(built("gpt2")[0], tmp_path / "model")
    (folder / "custom_generate").mkdir()
    for script in ("own.py", "custom_generate/generate.py"):
        (folder / script).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "no-such-implementation",
        "experts_implementation": "no-such-implementation",
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert "transformers" in start(folder).description
    with pytest.raises(UserError, match="runs no code from a model's repository"):
        start(folder, hf_overrides={"model_type": "own"})
    assert not (tmp_path / "ran").exists()


def test_no_weight_is_made_up(built, tmp_path):
    folder = shutil.copytree(built("gpt2")[0], tmp_path / "model")
    with pytest.raises(UserError, match=r"wte\.weight .* \(320, 64\), but .* \(300, 64\)"):
        start(folder, hf_overrides={"vocab_size": 300})
    tensors = load_file(built("gpt2")[0] / "model.safetensors")
    del tensors["transformer.h.1.ln_2.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lack transformer\.h\.1\.ln_2\.bias"):
        start(folder)


def test_the_config_alone_gives_the_number_of_parameters(built):
    folder, model = built("deepseek_v3")
    cuts = config_for(folder, ModelOptions()).tensors().values()
    assert sum(cut.size for cut in cuts) == model.num_parameters()


@pytest.mark.system
def test_a_child_process_checks_the_flags_before_any_weights_come(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="--max-model-len is 513, but the model's context is 512"):
        fetch_model(str(tmp_path), max_model_len=513, weights=False)
