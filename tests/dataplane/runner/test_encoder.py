"""Images in the runner, against transformers' whole model."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.models.vision.config import Vision
from kvplane.dataplane.protocol.images import Array
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner import prompt_passes, worker
from kvplane.dataplane.runner.backend import choose_tower_dtype
from kvplane.dataplane.runner.encoder_room import EncoderRoom
from kvplane.dataplane.runner.interface import Batch, PromptStretch
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.options import ModelOptions
from support.seeing import prompt_of, their_logits, transformers_model
from support.thread_workers import ThreadWorker
from support.tiny_model import SEEING

GREEDY = SamplingParams(temperature=0)
PICTURES = [1, 2, 3]
ROWS = 3


@pytest.fixture(scope="module")
def expected(seeing_model):
    @functools.cache
    def logits(name):
        prompt = prompt_of(name, PICTURES)
        return their_logits(transformers_model(seeing_model(name)), prompt.tokens, prompt.spans)

    return logits


def runner_of(folder, **options):
    runner = ModelRunner(folder, device="cpu", **{"kernels": "reference"} | options)
    runner.allocate(ROWS * runner.footprint.held(1) * 8)
    return runner


def add(batch, runner, prompt, start=0, end=None):
    """Each row has blocks of its own."""
    row = len(batch.starts)
    each = runner.footprint.held(1) * 8
    blocks = range(row * each, (row + 1) * each)
    states = runner.footprint.state_blocks
    batch.add(prompt.tokens[start:end], start, blocks[states:], GREEDY, blocks[:states])
    batch.images[row] = prompt.images


def step(runner, batch):
    runner.forward(batch)
    runner.sample(batch)
    return runner.collect()


def assert_matches_in_chunks(runner, prompt, theirs):
    """Chunks end inside spans where they may, and the last ones are single tokens."""
    first, second, _ = prompt.spans
    whole = runner.encoder_room.vision.whole_spans
    inside = [first.end] if whole else [first.start + 4, first.start + 5, second.end - 1]
    ends = [3, *inside, *range(len(prompt.tokens) - 2, len(prompt.tokens) + 1)]
    step(runner, Batch(encodes=prompt.images))
    for start, end in zip([0, *ends], ends, strict=False):
        batch = Batch()
        add(batch, runner, prompt, start, end)
        torch.testing.assert_close(runner.logits(batch)[0], theirs[end - 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "reference") for name in SEEING), ("gemma3", "cpu"), ("qwen3.5", "cpu")],
)
def test_logits_match_in_chunks(name, kernels, seeing_model, expected):
    """`test_seeing.py` has every family on the C kernels."""
    runner = runner_of(seeing_model(name), kernels=kernels)
    assert_matches_in_chunks(runner, prompt_of(name, PICTURES), expected(name))


@pytest.mark.parametrize("name", ["gemma4", "gemma4 moe", "qwen3.5"])
def test_two_workers_need_only_one_tower(name, seeing_model, expected, monkeypatch):
    options = {"tensor_parallel_size": 2, "kernels": "reference"}
    second = ThreadWorker(monkeypatch, seeing_model(name), 16, device="cpu", **options)
    runner = runner_of(seeing_model(name), remotes=[second], **options)
    assert second._worker.encoder is None
    assert_matches_in_chunks(runner, prompt_of(name, PICTURES), expected(name))


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_prompt_logprobs_hold_when_their_passes_part_an_image(
    name, seeing_model, expected, monkeypatch
):
    monkeypatch.setattr(prompt_passes, "SCORED_AT_ONCE", 10)
    runner = runner_of(seeing_model(name))
    prompt = prompt_of(name, PICTURES)
    batch = Batch(encodes=prompt.images)
    add(batch, runner, prompt)
    batch.prompt_stretches[0] = PromptStretch(0, prompt.tokens[1:], alternatives=0)
    output = step(runner, batch)
    theirs = expected(name).log_softmax(1)
    ours = torch.tensor([each.logprob for each in output.prompt_logprobs[0]])
    following = theirs[range(len(ours)), prompt.tokens[1:]]
    torch.testing.assert_close(ours, following, atol=1e-4, rtol=0)
    assert output.tokens == [theirs[-1].argmax()]


def changed(span, name, change):
    return replace(span, inputs=span.inputs | {name: Array.of(change(span.inputs[name].numpy()))})


def cut_short(span):
    pixels = span.inputs["pixel_values"]
    return replace(span, inputs=span.inputs | {"pixel_values": replace(pixels, data=b"1234")})


DAMAGE = {
    "not a number": lambda span: changed(span, "pixel_values", lambda pixels: pixels * np.nan),
    "another shape": lambda span: changed(span, "pixel_values", lambda pixels: pixels[..., :-1]),
    "too few bytes": cut_short,
    "no inputs": lambda span: replace(span, inputs={}),
    "another length": lambda span: replace(span, length=span.length - 1),
    "another grid": lambda span: replace(span, grid=(2, 2)),
}
OWN_DAMAGE = {
    "gemma4 moe": lambda span: changed(span, "image_position_ids", lambda places: places + 9999),
    "qwen3.5 moe": lambda span: changed(span, "image_grid_thw", lambda grid: grid[[0, 2, 1]]),
}


@pytest.mark.parametrize("name", ["idefics3", "gemma3", *OWN_DAMAGE])
def test_a_bad_image_fails_its_own_row_alone(name, seeing_model, expected):
    runner = runner_of(seeing_model(name), kernels="cpu")
    good = prompt_of(name, PICTURES)
    held = []
    for damage in filter(None, [*DAMAGE.values(), OWN_DAMAGE.get(name)]):
        bad = prompt_of(name, [9])
        bad.spans[0] = damage(bad.spans[0])
        batch = Batch(forgets=held, encodes=[*bad.images, *good.images])
        add(batch, runner, bad)
        add(batch, runner, good)
        output = step(runner, batch)
        assert output.failed == [0]
        assert output.tokens == [expected(name)[-1].argmax()]
        held = [image.key for image in batch.encodes]


def test_a_span_that_miscounts_a_known_image_fails_alone(seeing_model, expected):
    runner = runner_of(seeing_model("idefics3"))
    good = prompt_of("idefics3", PICTURES)
    bad = prompt_of("idefics3", PICTURES[:1])
    bad.spans[0] = DAMAGE["another length"](bad.spans[0])
    batch = Batch(encodes=[*bad.images, *good.images])
    add(batch, runner, bad)
    add(batch, runner, good)
    output = step(runner, batch)
    assert output.failed == output.unencoded == [0]
    assert output.tokens == [expected("idefics3")[-1].argmax()]


@pytest.mark.parametrize(("name", "calls"), [("idefics3", 1), ("qwen3.5", 1), ("gemma4", 3)])
def test_a_step_calls_the_tower_once_where_shapes_allow(name, calls, seeing_model):
    runner = runner_of(seeing_model(name))
    encoder = runner._worker.encoder
    seen = []
    encoder._tower.register_forward_hook(lambda *_: seen.append(1))
    images = prompt_of(name, [1, 2, 3, 4]).images
    step(runner, Batch(encodes=images))
    assert len(seen) == calls
    step(runner, Batch(forgets=[image.key for image in images[1:]]))
    assert list(encoder.outputs) == [images[0].key]


@pytest.mark.parametrize("name", SEEING)
def test_a_random_tower_in_16_bits_has_its_stated_size_and_takes_the_largest_call(
    name, seeing_model
):
    runner = runner_of(seeing_model(name), load_format="dummy", dtype="bfloat16")
    encoder = runner._worker.encoder
    matrices = (weight for weight in encoder._tower.parameters() if weight.ndim > 1)
    assert runner.encoder_room.vision.parameters == sum(map(torch.numel, matrices))
    outputs = []
    encoder._tower.register_forward_hook(lambda _tower, _inputs, output: outputs.append(output))
    encoder.run_largest_call(140)
    [tokens] = outputs
    assert len(tokens) >= 140
    assert tokens.isfinite().all()


def test_a_tower_may_pass_the_range_of_float16_beside_a_model_in_float16(seeing_model):
    runner = runner_of(seeing_model("qwen3.5"), dtype="float16")
    runner._worker.encoder._tower.visual.blocks[-1].mlp.linear_fc2.weight.mul_(1e6)
    prompt = prompt_of("qwen3.5", [1])
    batch = Batch(encodes=prompt.images)
    add(batch, runner, prompt)
    assert not step(runner, batch).failed
    assert choose_tower_dtype(torch.float16, torch.device("cuda")) == torch.bfloat16


def test_a_quantised_language_model_keeps_the_tower_as_stored(seeing_model, expected):
    runner = runner_of(seeing_model("idefics3"), quantization="int8")
    prompt = prompt_of("idefics3", PICTURES)
    runner.forward(Batch(encodes=prompt.images))
    batch = Batch()
    add(batch, runner, prompt)
    theirs = expected("idefics3")[-1]
    assert 0 < (runner.logits(batch)[0] - theirs).norm() < 0.1 * theirs.norm()


def test_the_pool_leaves_room_for_the_encoder(seeing_model, monkeypatch):
    monkeypatch.setattr(worker, "free_memory", lambda: 2**26)

    def pool_bytes(**options):
        runner = ModelRunner(seeing_model("idefics3"), device="cpu", kernels="reference", **options)
        return runner.blocks_in_free_memory(16, 256) * runner.block_bytes

    text_only = pool_bytes(images=ImageOptions(language_model_only=True))
    with_cache = pool_bytes(encoder_cache_size=2**16)
    half_the_cache = 2**16 * 64 * 4 / 2
    assert text_only - with_cache == pytest.approx(half_the_cache, rel=0.02)
    assert pool_bytes(encoder_cache_size=2**16, max_num_encoder_input_tokens=2048) < with_cache


@pytest.mark.parametrize(
    ("on_cpu", "most_tokens", "flags", "sizes"),
    [
        (True, 64, {}, (64, 16_384)),
        (False, 64, {}, (2048, 16_384)),
        (False, 16_384, {}, (16_384, 32_768)),
        (True, 16_384, {}, (2048, 16_384)),
        (True, 64, {"max_num_encoder_input_tokens": 10_000}, (10_000, 20_000)),
        (False, 64, {"encoder_cache_size": 100}, (100, 100)),
    ],
)
def test_the_budget_and_the_cache(on_cpu, most_tokens, flags, sizes):
    vision = Vision(given={}, text_size=8, most_tokens=most_tokens)
    room = EncoderRoom.of(vision, ModelOptions(**flags), on_cpu=on_cpu)
    assert (room.budget, room.cache) == sizes


def test_a_node_that_will_refuse_large_images_says_so_as_it_starts(seeing_model, caplog):
    runner_of(seeing_model("qwen3.5"))
    assert "refused" not in caplog.text
    any_photo = ImageOptions(mm_processor_kwargs={"max_pixels": 2**20})
    runner_of(seeing_model("qwen3.5"), images=any_photo)
    assert "An image can have 16384 tokens, and those of over 2048 will be refused" in caplog.text


def rewrite_weights(change):
    def rewrite(folder):
        path = folder / "model.safetensors"
        weights = ((name, change(name, it)) for name, it in load_file(path).items())
        save_file({name: it.clone() for name, it in weights if it is not None}, path)

    return rewrite


def rewrite_tower_config(**fields):
    def rewrite(folder):
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"] |= fields
        (folder / "config.json").write_text(json.dumps(config))

    return rewrite


def without_processor(folder):
    for path in folder.glob("*processor_config.json"):
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "options", "why"),
    [
        (without_processor, {}, "neither preprocessor_config.json"),
        (rewrite_weights(lambda name, it: None if "vision" in name else it), {}, "weights lack"),
        (
            rewrite_weights(lambda name, it: it.to(torch.int8) if "fc1.weight" in name else it),
            {},
            "tower is quantised",
        ),
        (rewrite_tower_config(intermediate_size=32), {}, "config.json calls for"),
        (rewrite_tower_config(patch_size=0), {}, "vision_config is not valid"),
        (rewrite_tower_config(num_attention_heads=3), {}, "transformers cannot build"),
        (None, {"images": ImageOptions(language_model_only=True)}, "turned off"),
        (None, {"images": ImageOptions(limit_mm_per_prompt=0)}, "turned off"),
        (None, {"model_impl": "transformers"}, "runs through transformers"),
    ],
)
def test_a_model_that_cannot_see_still_reads_text(
    spoil, options, why, seeing_model, expected, tmp_path
):
    folder = shutil.copytree(seeing_model("gemma3"), tmp_path / "model")
    if spoil:
        spoil(folder)
    runner = runner_of(folder, **options)
    assert runner.encoder_room is None
    assert why in runner.why_no_images
    batch = Batch()
    add(batch, runner, prompt_of("gemma3", []))
    theirs = expected("gemma3")[len(batch.token_ids) - 1]
    torch.testing.assert_close(runner.logits(batch)[0], theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_the_tower_may_be_nested_as_any_transformers_did(prefix, seeing_model, expected, tmp_path):
    folder = shutil.copytree(seeing_model("gemma3"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    nested = {
        re.sub(r".*vision_tower\.(vision_model\.)?", prefix, name): it.clone()
        for name, it in weights.items()
    }
    save_file(nested, folder / "model.safetensors")
    assert_matches_in_chunks(runner_of(folder), prompt_of("gemma3", PICTURES), expected("gemma3"))
