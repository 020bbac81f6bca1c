"""The examples in docs/gateways.md, run as they are written."""

import json
import re
import subprocess
import sys

from google.protobuf import json_format
from smg_grpc_proto.generated.vllm_engine_pb2 import GetLoadsResponse

from kvplane.v1.inference_pb2 import GenerateResponse
from support import needs
from support.processes import story


def run_example(node, language, *program):
    manual = (needs.REPOSITORY / "docs/gateways.md").read_text()
    example = re.search(f"```{language}\n(.*?)```", manual, re.DOTALL)[1]
    example = example.replace("127.0.0.1:50051", node.grpc_address)
    return subprocess.check_output([*program, example], text=True, timeout=100)


def test_python(node):
    assert run_example(node, "python", sys.executable, "-P", "-c") in ("yes", "no")


def test_grpcurl_finds_both_services_by_reflection(node):
    needs.program("grpcurl")
    services, brace, objects = run_example(node, "sh", "sh", "-ec").partition("{")
    assert {"kvplane.v1.Inference", "vllm.grpc.engine.VllmEngine"} <= set(services.split())
    *_, last, loads = json.loads("[" + (brace + objects).replace("}\n{", "},{") + "]")
    assert 0 < json_format.ParseDict(last, GenerateResponse()).usage.completion_tokens <= 8
    assert story(node.db, last["id"])["tenant"] == "acme"
    assert json_format.ParseDict(loads, GetLoadsResponse()).loads[0].max_running_requests == 2
