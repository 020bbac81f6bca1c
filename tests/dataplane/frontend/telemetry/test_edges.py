"""A rule written for vLLM 0.36, or for an earlier kvplane, finds the `le` that it names."""

import re

import pytest
from prometheus_client import generate_latest

from kvplane.dataplane.frontend.telemetry.metrics import Metrics

OUR_SECONDS = """0.0001 0.00025 0.0005 0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1.0 2.5 5.0
    10.0 25.0 50.0 100.0 250.0 500.0 1000.0 2500.0 5000.0"""
FIRST_TOKEN = """0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0
    40.0 80.0 160.0 640.0 2560.0"""
PER_TOKEN = (
    "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0"
)
REQUEST = """0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0
    960.0 1920.0 7680.0"""
# For a model of ten million tokens.
TOKENS = """1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 2000.0 5000.0 10000.0 20000.0
    50000.0 100000.0 200000.0 500000.0 1e+06 2e+06 5e+06 1e+07"""

EDGES = {
    "time_to_first_token_seconds": (FIRST_TOKEN, OUR_SECONDS),
    "inter_token_latency_seconds": (PER_TOKEN, OUR_SECONDS),
    "request_time_per_output_token_seconds": (PER_TOKEN, OUR_SECONDS),
    "e2e_request_latency_seconds": (REQUEST, OUR_SECONDS),
    "request_queue_time_seconds": (REQUEST, OUR_SECONDS),
    "request_prefill_time_seconds": (REQUEST, OUR_SECONDS),
    "request_decode_time_seconds": (REQUEST, OUR_SECONDS),
    "request_inference_time_seconds": (REQUEST, OUR_SECONDS),
    "request_prompt_tokens": (TOKENS,),
    "request_generation_tokens": (TOKENS,),
}


@pytest.fixture(scope="module")
def page():
    return generate_latest(Metrics("m", {}).registry).decode()


def test_every_histogram_under_a_name_of_vllms_is_listed(page):
    assert set(re.findall(r"# TYPE vllm:(\w+) histogram", page)) == EDGES.keys()


@pytest.mark.parametrize("name", EDGES)
def test_a_histogram_has_each_edge_once_and_in_order(page, name):
    served = re.findall(rf'vllm:{name}_bucket{{.*\ble="(.*?)"', page)
    assert set(" ".join(EDGES[name]).split()) - set(served) == set()
    assert served == sorted(set(served), key=float)
