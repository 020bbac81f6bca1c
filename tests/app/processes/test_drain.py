"""What a node does between SIGTERM and its exit."""

import re
import signal
from contextlib import closing

import grpc
import psutil
import pytest

from kvplane.v1 import inference_pb2, inference_pb2_grpc
from support.processes import events, eventually, kvplane, story


def probes(node):
    return [node.http.get(path).status_code for path in ("/health", "/health/live")]


@pytest.mark.parametrize("timeout_s", [pytest.param(0, marks=pytest.mark.system), 0.5])
def test_requests_that_outlast_the_timeout_end_with_a_retryable_status(
    tiny_model, processes, timeout_s
):
    node = processes.serve(tiny_model, "--fake-step-ms", 20, "--shutdown-timeout", timeout_s)
    request = inference_pb2.GenerateRequest(text="Hello", max_tokens=30000, ignore_eos=True)
    with closing(node.stream()) as response, grpc.insecure_channel(node.grpc_address) as channel:
        chunks, call = events(response), inference_pb2_grpc.InferenceStub(channel).Generate(request)
        ids = next(chunks)["id"], next(call).id
        node.popen.send_signal(signal.SIGTERM)
        assert list(chunks)[-1]["error"]["code"] == 503
        with pytest.raises(grpc.RpcError) as ended:
            list(call)
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
    assert node.popen.wait(100) == 0
    assert "Finishing the requests in flight: 2," in node.log
    assert re.search("reached --shutdown-timeout after .*, with 2 requests cut off", node.log)
    assert processes.unshipped() == []
    assert [story(processes.db, each)["outcome"] for each in ids] == ["interrupted"] * 2


@pytest.mark.system
def test_a_second_signal_ends_the_wait(tiny_model, processes):
    node = processes.serve(tiny_model, "--fake-step-ms", 20, "--shutdown-timeout", 600)
    with closing(node.stream()):
        node.popen.send_signal(signal.SIGTERM)
        node.wait_for("Finishing the requests in flight: 1, within 600 s")
        assert node.stop() == 0
    assert re.search("ended by a second signal after .*, with 1 request cut off", node.log)


@pytest.mark.system
def test_a_node_is_live_unless_its_engine_is_stuck(tiny_model, processes):
    scheduler = processes.scheduler()
    flags = ["--scheduler", scheduler.address, "--fake-step-ms", 20, "--stall-timeout", 2]
    node = processes.node(tiny_model, *flags)
    children = psutil.Process(node.popen.pid).children()
    [engine] = [child for child in children if "kvplane.app.processes.engine" in child.cmdline()]
    with closing(node.stream()):
        scheduler.kill()
        eventually(lambda: probes(node) == [200, 200])
        engine.suspend()
        eventually(lambda: probes(node) == [503, 503])
        engine.resume()
        eventually(lambda: probes(node) == [200, 200])

        node.popen.send_signal(signal.SIGTERM)
        eventually(lambda: probes(node) == [503, 200])
        refused = node.complete()
        assert (refused.status_code, refused.headers["connection"]) == (503, "close")
        assert "retry-after" in refused.headers
    assert node.popen.wait(100) == 0
    assert re.search("drain finished after .*, with no request cut off", node.log)
    assert processes.unshipped(), "with no scheduler, the audit stays for the next start"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--shutdown-timeout=-1"], "'-1' is not a number of seconds, 0 or more"),
        (["--shutdown-timeout=nan"], "'nan' is not a number of seconds, 0 or more"),
        (["--scheduler", "a:1,b"], "'b' is not HOST:PORT"),
        (["--scheduler", "a:1,"], "'' is not HOST:PORT"),
    ],
)
def test_a_bad_flag_is_named(flags, complaint):
    run = kvplane("node", "model", "--scheduler", "127.0.0.1:1", *flags)
    assert (run.returncode, complaint in run.stderr) == (2, True)
