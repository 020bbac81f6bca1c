"""Sampling parameters travel by name, so a misspelt field would be dropped without an error."""

import json

import pytest

from kvplane.dataplane.frontend.auth.caller import identify
from kvplane.dataplane.frontend.auth.credentials import Rights
from kvplane.dataplane.frontend.grpc.calls import sampling_of
from kvplane.dataplane.frontend.http.openai.parsing import parse
from kvplane.dataplane.frontend.http.openai.requests import CompletionBody
from kvplane.dataplane.frontend.request import SAMPLING_NAMES
from kvplane.v1.inference_pb2 import GenerateRequest


@pytest.mark.parametrize("name", SAMPLING_NAMES)
def test_each_sampling_parameter_can_be_set_over_http_and_grpc(name):
    body = parse(CompletionBody, json.dumps({"prompt": "Hi", name: 1}).encode())
    [request] = body.requests(identify(Rights(), ()))
    assert request.sampling == dict.fromkeys(SAMPLING_NAMES) | {name: 1}
    assert sampling_of(GenerateRequest(**{name: 1})) == {name: 1}
