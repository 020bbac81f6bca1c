"""From a body with images to its submission."""

import asyncio
import gc
import logging

import numpy as np
import pytest
import transformers
from msgspec.structs import replace

from kvplane.common.errors import UserError
from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.auth.credentials import GATEWAY
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.http.anthropic.body import MessagesBody
from kvplane.dataplane.frontend.http.responses.body import ResponsesBody
from kvplane.dataplane.frontend.images import reader
from kvplane.dataplane.images import decoding
from support.pictures import (
    MARKUP,
    SeeingFrontEnd,
    data_url,
    digests_of,
    drawn,
    image_part,
    in_base64,
    processor_settings,
    saved,
    seeing_tokenizer,
    text_part,
    tokens_of,
    user,
)
from support.processes import eventually

PICTURE = drawn()
OTHER = drawn(seed=1)
WHAT = text_part("What is it?")
SHAPES = [(40, 30), (9, 70), (1, 1), (33, 32), (150, 3)]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}


@pytest.fixture(scope="module")
def qwen():
    return SeeingFrontEnd()


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "decode", lambda _: pytest.fail("It was decoded."))


def their_processor(family, monkeypatch):
    """Without its parts for video and audio, which need torchvision."""
    monkeypatch.setattr(
        transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None
    )
    whole, of_images, more = {
        "idefics3": ("Idefics3", "Idefics3", {"image_seq_len": 16}),
        "gemma3": ("Gemma3", "Gemma3", {"image_seq_length": 16}),
        "gemma4": ("Gemma4", "Gemma4", {"video_processor": None, "feature_extractor": None}),
        "qwen3_5": ("Qwen3VL", "Qwen2VL", {}),
    }[family]
    images = getattr(transformers, f"{of_images}ImageProcessorPil")(**processor_settings(family))
    return getattr(transformers, f"{whole}Processor")(
        image_processor=images, tokenizer=seeing_tokenizer(family), **more
    )


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        *((family, {}) for family in MARKUP),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 100}}),
        ("gemma3", CROPS),
        ("gemma4", {"max_soft_tokens": 140}),
        ("qwen3_5", {"size": {"shortest_edge": 256, "longest_edge": 640}}),
    ],
)
def test_tokens_and_inputs_are_exactly_transformers(family, tuning, monkeypatch):
    pictures = [drawn(*shape, seed) for seed, shape in enumerate(SHAPES)]

    def chat(first, second, third, *others):
        return [
            {"role": "system", "content": "Look."},
            user(first, text_part(" and "), text_part("also\n"), second, third),
            {"role": "assistant", "content": "Yes."},
            user(WHAT, *others),
        ]

    processor = their_processor(family, monkeypatch)
    text = processor.tokenizer.apply_chat_template(
        chat(*[{"type": "image"}] * len(pictures)), tokenize=False, add_generation_prompt=True
    )
    theirs = processor(text=[text], images=[pictures], return_tensors="np", **tuning)
    front_end = SeeingFrontEnd(family, tuning=tuning)
    ours = front_end.submit({"messages": chat(*map(image_part, pictures))})

    assert tokens_of(ours) == theirs["input_ids"][0].tolist()
    places = [at for span in ours.images for at in range(span.start, span.end)]
    assert places == [at for at, token in enumerate(tokens_of(ours)) if token == 319]
    least = sum(front_end.processor.least_tokens(*shape) for shape in SHAPES)
    assert least <= len(places) if tuning else least == len(places)
    if family == "gemma4":  # ours have no padding
        real = theirs["image_position_ids"][..., 0] >= 0
        theirs = {name: theirs[name][real] for name in ours.images[0].inputs}
    for name in ours.images[0].inputs:
        arrays = [span.inputs[name] for span in ours.images]
        assert all(array.is_whole for array in arrays)
        values = np.concatenate([array.numpy().ravel() for array in arrays])
        assert np.array_equal(values, theirs[name].ravel())


def test_a_digest_follows_the_pixels_and_not_the_file(qwen):
    files = saved(PICTURE), saved(PICTURE, "WEBP", lossless=True), saved(OTHER)
    first, same, other = digests_of(qwen.ask(*map(image_part, files)))
    assert first == same != other


def test_every_spelling_of_an_image_gives_the_same_submission(qwen):
    url = data_url(PICTURE)
    data = in_base64(PICTURE)
    wanted = qwen.ask(image_part(PICTURE), WHAT)
    anthropic = {"type": "image", "source": {"type": "base64", "media_type": "x", "data": data}}
    parts = [
        {"type": "image_url", "image_url": url},
        {"image_url": {"url": url, "detail": "low"}},
        {"type": "image", "base64": data, "mime_type": "image/png"},
        {"type": "image", "data": data, "mimeType": "image/png"},
    ]
    others = [
        *(qwen.ask(part, WHAT) for part in parts),
        qwen.submit({"messages": [user(anthropic, WHAT)], "max_tokens": 1}, MessagesBody),
        qwen.submit(
            {"input": [user({"type": "input_image", "image_url": url}, WHAT)]}, ResponsesBody
        ),
    ]
    assert wanted.images
    assert all((each.prompt, each.images) == (wanted.prompt, wanted.images) for each in others)


def test_a_tools_image_is_seen_even_if_the_template_would_drop_it(qwen):
    def block(picture):
        return {"type": "image", "source": {"type": "base64", "data": in_base64(picture)}}

    call = {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(OTHER)]}
    messages = [user(WHAT), {"role": "assistant", "content": [call]}, user(block(PICTURE), result)]
    items = [
        {"type": "function_call", "call_id": "a", "name": "screenshot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image_part(OTHER)]},
        user(image_part(PICTURE)),
    ]
    in_order = digests_of(qwen.ask(image_part(OTHER), image_part(PICTURE)))
    assert (
        digests_of(qwen.submit({"messages": messages, "max_tokens": 1}, MessagesBody)) == in_order
    )
    assert digests_of(qwen.submit({"input": items}, ResponsesBody)) == in_order


def test_a_system_turns_image_stands_where_it_was_put(qwen):
    system = {"role": "system", "content": [text_part("A"), image_part(PICTURE), text_part("B")]}
    submission = qwen.submit({"messages": [system, user(WHAT)]})
    [span] = submission.images
    markup = f"<|vision_start|>{'<|image_pad|>' * span.length}<|vision_end|>"
    assert qwen.text_of(submission).startswith(f"<|system|>A{markup}B<|end|>")


@pytest.mark.parametrize("family", MARKUP)
def test_text_that_spells_an_images_token_stays_text(family):
    front_end = SeeingFrontEnd(family)
    placeholder, tokens = MARKUP[family]
    token = tokens["image_token"]
    plain = front_end.ask(text_part("Is @ a tag?"), image_part(PICTURE))
    for spelled in placeholder, token, token * 2:
        said = front_end.ask(text_part(f"Is {spelled} a tag?"), image_part(PICTURE))
        assert front_end.text_of(said) == front_end.text_of(plain).replace("@", spelled)
        assert tokens_of(said).count(319) == tokens_of(plain).count(319)
        assert said.prompt_tokens - said.images[0].start == (
            plain.prompt_tokens - plain.images[0].start
        )
    assert front_end.ask(text_part(token)).images == ()


def test_an_images_token_that_the_template_puts_together_is_refused():
    halves = text_part("<image_so"), text_part("ft_token>")
    with pytest.raises(ApiError, match="The prompt has <image_soft_token> 2 times"):
        SeeingFrontEnd("gemma3").ask(*halves, image_part(PICTURE))


def test_truncation_keeps_whole_spans(qwen):
    parts = image_part(PICTURE), image_part(OTHER), WHAT
    whole = qwen.ask(*parts)
    first, second = whole.images
    cut = qwen.ask(*parts, truncate_prompt_tokens=whole.prompt_tokens - first.start - 1)
    assert tokens_of(cut) == tokens_of(whole)[first.end :]
    assert [(span.start, span.digest) for span in cut.images] == [
        (second.start - first.end, second.digest)
    ]


@pytest.mark.parametrize(
    ("options", "pictures", "cause"),
    [
        ({"most_images": 1}, [PICTURE, OTHER], "2 images, but --limit-mm-per-prompt is 1"),
        ({"ready": {"max_model_len": 20}}, [PICTURE, OTHER], "context length is 20 .* take 24"),
        ({"ready": {"most_span_tokens": 0}}, [PICTURE], "takes no images"),
        ({"ready": {"most_span_tokens": 0, "why_no_images": "GGUF."}}, [PICTURE], "GGUF"),
        ({}, [PICTURE, drawn(300, 1)], "Image 2 has a shape .* aspect ratio"),
        ({}, [PICTURE, b"GIF89a"], "Image 2 is GIF"),
        ({}, ["file:///photo.png"], "Image 1 has no data:, http or https URL"),
        (
            {},
            [" http://127.0.0.1/photo.png\n"],
            "Image 1 is at a URL, and this server fetches none",
        ),
        ({}, [in_base64(PICTURE)], "Image 1 has no data:, http or https URL"),
    ],
)
def test_a_refusal_comes_before_any_decoding(options, pictures, cause, no_decoding):
    with pytest.raises(ApiError, match=cause) as refused:
        SeeingFrontEnd(**options).ask(*map(image_part, pictures))
    assert (refused.value.failure, refused.value.param) == (Failure.INVALID, "messages")


@pytest.mark.parametrize("limit", ["MAX_PIXELS_IN_ALL", "MAX_INPUT_BYTES"])
def test_a_requests_images_have_limits_together(qwen, limit, monkeypatch, no_decoding):
    monkeypatch.setattr(reader, limit, 2399)
    with pytest.raises(ApiError, match="a request may have 2399"):
        qwen.ask(image_part(PICTURE), image_part(OTHER))


def test_the_room_for_images_is_not_for_many_long_prompts(qwen):
    ticket = qwen.builder.check(qwen.request({"messages": [user(WHAT)]}))
    with pytest.raises(ApiError, match="about 17000000 characters") as refused:
        asyncio.run(qwen.builder.prompts.encode(ticket, ["a" * 1_000_000] * 17, None))
    assert refused.value.failure is Failure.TOO_LARGE


def test_a_prompt_that_is_too_long_can_still_be_counted():
    front_end = SeeingFrontEnd(ready={"max_model_len": 5})
    request = front_end.request({"messages": [user(image_part(PICTURE))]})
    ticket = front_end.builder.check(request)
    tokens = asyncio.run(front_end.builder.prompts.tokens(ticket, request.prompt, None))
    assert tokens.count(319) == 12


def test_a_damaged_file_fails_alone(qwen):
    async def both():
        files = saved(PICTURE)[:-500], saved(drawn(99, 99))
        requests = (qwen.request({"messages": [user(image_part(file))]}) for file in files)
        return await asyncio.gather(*map(qwen.build, requests), return_exceptions=True)

    damaged, sound = asyncio.run(both())
    assert damaged.failure is Failure.INVALID
    assert "Image 1 is damaged" in str(damaged)
    assert sound.images
    assert {"images", "images_queue"} == sound.prepared_ns.keys()


def test_held_images_shed_their_own_tenant_and_class_until_they_are_freed():
    front_end = SeeingFrontEnd(image_memory=1)

    def ask(tenant, priority=0):
        request = front_end.request({"messages": [user(image_part(PICTURE))]})
        claims = Claims(tenant=tenant, priority=priority)
        try:
            return asyncio.run(
                front_end.build(replace(request, caller=Caller(rights=GATEWAY, claims=claims)))
            )
        except ApiError as error:
            return error.failure

    held = ask("a")
    assert ask("a") is Failure.OVERLOADED
    assert ask("a", priority=1000).images
    assert front_end.ask(WHAT).prompt
    size = held.images[0].input_bytes + 3 * len(saved(PICTURE))
    front_end = SeeingFrontEnd(image_memory=size)
    held = [ask("a"), ask("b")]
    assert all(each.images for each in held)
    assert ask("c") is Failure.OVERLOADED
    del held[0]
    # The thread that decoded it may hold it a moment longer.
    eventually(lambda: ask("c") is not Failure.OVERLOADED)


def test_a_request_that_fails_frees_its_images_with_no_collection():
    front_end = SeeingFrontEnd(image_memory=2)

    async def failure_of(*pictures):
        try:
            await front_end.build(
                front_end.request({"messages": [user(*map(image_part, pictures))]})
            )
        except ApiError as error:
            return error.failure

    gc.disable()
    try:
        assert asyncio.run(failure_of(PICTURE, saved(OTHER)[:-500])) is Failure.INVALID
        eventually(lambda: asyncio.run(failure_of(PICTURE)) is None)
    finally:
        gc.enable()


def test_the_processors_settings_are_tried_at_the_start(caplog):
    with pytest.raises(UserError, match=r"max_soft_tokens.*--mm-processor-kwargs"):
        SeeingFrontEnd("gemma4", tuning={"max_soft_tokens": 99})
    with pytest.raises(UserError, match="--mm-processor-kwargs"):
        SeeingFrontEnd(tuning={"max_pixels": "many"})
    with caplog.at_level(logging.WARNING):
        front_end = SeeingFrontEnd(tuning={"fps": 2, "images_kwargs": {"max_pixels": 256}})
    assert "fps has no effect" in caplog.text
    with pytest.raises(ApiError, match="Use the flag"):
        front_end.ask(image_part(PICTURE), mm_processor_kwargs={"max_pixels": 64})
    assert front_end.processor.most_span_tokens == 4
    assert front_end.ask(image_part(drawn(99, 99))).images[0].grid == (2, 2)
