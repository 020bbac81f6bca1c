import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvplane.v1 import inference_pb2_grpc
from kvplane.v1.inference_pb2 import GenerateRequest
from support.processes import story

ENDLESS = {"text": "Hello", "ignore_eos": True}


@pytest.fixture
def channel(node):
    with grpc.insecure_channel(node.grpc_address) as opened:
        yield opened


@pytest.fixture
def generate(channel):
    stub = inference_pb2_grpc.InferenceStub(channel)
    return lambda timeout=None, **fields: stub.Generate(GenerateRequest(**fields), timeout)


def test_generate_streams_what_http_answers(node, generate):
    responses = list(generate(**ENDLESS, max_tokens=16, temperature=0, priority=3))
    [choice] = node.complete("Hello", ignore_eos=True, return_token_ids=True).json()["choices"]
    assert [token for r in responses for token in r.token_ids] == choice["token_ids"]
    assert "".join(response.text for response in responses) == choice["text"]
    assert (responses[-1].finish_reason, responses[-1].usage.completion_tokens) == ("length", 16)
    assert story(node.db, responses[0].id)["priority"] == 3


def test_cancelling_aborts(node, generate):
    call = generate(**ENDLESS)
    request_id = next(call).id
    call.cancel()
    assert story(node.db, request_id)["outcome"] == "aborted"


@pytest.mark.parametrize("deadline", [{"timeout": 1}, {"timeout_ms": 100}], ids=str)
def test_a_deadline_ends_the_request(node, generate, deadline):
    with pytest.raises(grpc.RpcError) as failure:
        list(generate(**ENDLESS, **deadline, request_id=str(deadline)))
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert story(node.db, str(deadline))["outcome"] == "expired"


@pytest.mark.parametrize(
    ("fields", "code", "complaint"),
    [
        ({}, "INVALID_ARGUMENT", "no prompt"),
        ({"token_ids": {"ids": [999]}}, "INVALID_ARGUMENT", "vocabulary"),
        ({"text": "Hi", "max_tokens": 99999}, "INVALID_ARGUMENT", "32000"),
        ({"chat": {}}, "INVALID_ARGUMENT", "no messages"),
        ({"text": "Hi", "model": "other"}, "NOT_FOUND", "tiny"),
    ],
)
def test_a_bad_request_gets_its_status(generate, fields, code, complaint):
    with pytest.raises(grpc.RpcError) as failure:
        list(generate(**fields))
    assert failure.value.code().name == code
    assert complaint in failure.value.details()


def test_health_and_reflection_are_standard(channel):
    health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    watch = health.Watch(request)
    assert (
        health.Check(request).status == next(watch).status == health_pb2.HealthCheckResponse.SERVING
    )
    watch.cancel()
    assert "kvplane.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
