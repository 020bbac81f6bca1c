"""A tiny Qwen3.5 as its users reach it: by each client, through a router, and through smg."""

import json

import anthropic
import grpc
import pytest

from kvplane.v1 import inference_pb2 as pb
from kvplane.v1 import inference_pb2_grpc
from support import smg
from support.openai_client import client_of
from support.pictures import (
    data_url,
    drawn,
    image_part,
    in_base64,
    saved,
    seeing_tokenizer,
    text_part,
    user,
)
from support.processes import Processes, story

pytestmark = pytest.mark.system

PICTURE = drawn(32, 24)  # which needs no resizing, so that smg's way of that does not matter
OTHER = drawn(32, 24, seed=1)
WHAT = "What is it?"
IMAGE_TOKENS = 12
SHAPES = {"merge_size": 2, "temporal_patch_size": 2, "do_normalize": True}
SHAPES |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    from support.seeing import build_seeing_model

    with Processes(tmp_path_factory.mktemp("images")) as processes:
        folder = build_seeing_model(processes.folder / "model", "qwen3.5")
        seeing_tokenizer("qwen3_5").save_pretrained(folder)
        settings = folder / "preprocessor_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | SHAPES))
        flags = "--served-model-name", "tiny", "--log-level", "debug", "--enable-log-requests"
        scheduler = processes.scheduler()
        processes.one = processes.node(folder, *flags, "--scheduler", scheduler.address)
        nodes = [processes.one.grpc_address]
        processes.front = processes.router(folder, nodes, scheduler.address, *flags).ready()
        yield processes
        for process in processes.one, processes.front:
            assert "Traceback" not in process.log
            assert in_base64(PICTURE)[100:140] not in process.log


def chat(picture, **fields):
    messages = [user(image_part(picture), text_part(WHAT))]
    return {"model": "tiny", "messages": messages, "max_tokens": 1, "temperature": 0} | fields


def likelihood(http, picture):
    """Of the first token, which shows any change in what the model saw."""
    response = http.post("/v1/chat/completions", json=chat(picture, logprobs=True, top_logprobs=1))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["logprobs"]["content"][0]["logprob"]


@pytest.mark.parametrize("way", ["one", "front"])
def test_each_api_shows_the_model_the_picture_and_counts_it(fleet, way):
    server = getattr(fleet, way)
    seen = likelihood(server.http, PICTURE)
    assert likelihood(fleet.one.http, PICTURE) == pytest.approx(seen, abs=1e-4)
    assert likelihood(server.http, OTHER) != pytest.approx(seen, abs=1e-4)
    tokens = server.http.post("/tokenize", json={"messages": chat(PICTURE)["messages"]}).json()
    assert tokens["tokens"].count(319) == IMAGE_TOKENS
    with client_of(server) as client:
        completion = client.chat.completions.create(**chat(PICTURE))
        image = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
        response = client.responses.create(
            model="tiny", input=[user(image, text_part(WHAT))], max_output_tokens=1
        )
    assert completion.usage.prompt_tokens == response.usage.input_tokens == tokens["count"]
    assert "images" in {part["part"] for part in story(fleet.db, completion.id)["split"]}

    source = {"type": "base64", "media_type": "image/png", "data": in_base64(PICTURE)}
    messages = [user({"type": "image", "source": source}, text_part(WHAT))]
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", http_client=direct) as client:
        counted = client.messages.count_tokens(model="tiny", messages=messages)
        usage = client.messages.create(model="tiny", messages=messages, max_tokens=1).usage
    assert counted.input_tokens == tokens["count"]
    assert usage.input_tokens + usage.cache_read_input_tokens == tokens["count"]

    parts = [pb.ContentPart(image=saved(PICTURE)), pb.ContentPart(text=WHAT)]
    asked = pb.Chat(messages=[pb.ChatMessage(role="user", parts=parts)])
    request = pb.GenerateRequest(chat=asked, max_tokens=1, temperature=0, logprobs=0)
    with grpc.insecure_channel(server.grpc_address) as channel:
        first, *_ = inference_pb2_grpc.InferenceStub(channel).Generate(request)
    assert first.logprobs[0].logprob == pytest.approx(seen, abs=1e-4)


def test_a_body_has_room_for_photos_and_no_more(fleet):
    padded = saved(PICTURE) + bytes(13 << 20)  # in base64, more than a body of text may have
    assert likelihood(fleet.front.http, padded) == pytest.approx(
        likelihood(fleet.one.http, PICTURE), abs=1e-4
    )
    response = fleet.one.http.post("/v1/chat/completions", content=b" " * (64 << 20) + b"{}")
    assert response.status_code == 413
    assert "smaller images" in response.text


@pytest.mark.parametrize("processing", ["auto", "router"])
def test_smg_passes_on_a_file_or_its_pixels(fleet, processing):
    gateway = smg.in_front_of(fleet, [fleet.one], "--mm-processing", processing)
    for picture in PICTURE, OTHER:
        seen = likelihood(fleet.one.http, picture)
        assert likelihood(gateway.http, picture) == pytest.approx(seen, abs=1e-3)
