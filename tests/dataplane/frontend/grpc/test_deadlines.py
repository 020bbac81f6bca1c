"""A call that ends at its deadline has expired, whichever side notices first."""

import itertools
import time
from contextlib import suppress

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

from kvplane.dataplane.frontend.streams import is_at_deadline
from kvplane.dataplane.protocol.submission import Submission
from kvplane.v1 import inference_pb2, inference_pb2_grpc
from support.processes import Processes, eventually, story

MS = 1_000_000
NAMES = (f"call-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def paced(tiny_model, tmp_path_factory):
    """A request here takes over five minutes on any machine."""
    with Processes(tmp_path_factory.mktemp("paced")) as processes:
        node = processes.serve(tiny_model, "--fake-step-ms", 10)
        with grpc.insecure_channel(node.grpc_address) as node.channel:
            node.db = processes.db
            yield node


def inference(node, name, timeout, **fields):
    request = inference_pb2.GenerateRequest(text="Hi", ignore_eos=True, request_id=name, **fields)
    return inference_pb2_grpc.InferenceStub(node.channel).Generate(request, timeout)


def vllm_engine(node, name, timeout):
    request = vllm_engine_pb2.GenerateRequest(
        text="Hi", request_id=name, stream=True, sampling_params={"ignore_eos": True}
    )
    return vllm_engine_pb2_grpc.VllmEngineStub(node.channel).Generate(request, timeout)


def prompt_call(node, service):
    """A call with a second to live. One held up on its way would have a later deadline there."""

    def attempt():
        name, sent_at = next(NAMES), time.monotonic()
        call = service(node, name, 1)
        with suppress(grpc.RpcError):
            next(call)
            if time.monotonic() - sent_at < 0.12:
                return name, call, sent_at
        call.cancel()
        return None

    return eventually(attempt)


@pytest.mark.parametrize("service", [inference, vllm_engine])
class TestEachService:
    def test_a_call_that_times_out_has_expired(self, paced, service):
        name, call, _ = prompt_call(paced, service)
        with pytest.raises(grpc.RpcError) as failure:
            list(call)
        assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert story(paced.db, name)["outcome"] == "expired"

    def test_so_has_one_whose_timer_beats_the_nodes(self, paced, service):
        name, call, sent_at = prompt_call(paced, service)
        time.sleep(max(0, sent_at + 0.9 - time.monotonic()))
        call.cancel()
        assert story(paced.db, name)["outcome"] == "expired"

    @pytest.mark.parametrize("timeout", [None, 600])
    def test_one_that_is_cancelled_early_is_aborted(self, paced, service, timeout):
        call = service(paced, name := next(NAMES), timeout)
        next(call)
        call.cancel()
        assert story(paced.db, name)["outcome"] == "aborted"


def test_the_node_ends_a_request_at_its_own_timeout(paced):
    with pytest.raises(grpc.RpcError, match="deadline has passed") as failure:
        list(inference(paced, "own", 600, timeout_ms=100))
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert story(paced.db, "own")["outcome"] == "expired"


@pytest.mark.parametrize(
    ("timeout_ms", "from_ms"), [(0, 0), (100, 50), (1000, 700), (60_000, 56_750)]
)
def test_the_margin_covers_rounding_and_transit_but_never_the_first_half(timeout_ms, from_ms):
    submission = Submission("a", b"", 1, arrived_ns=7 * MS, deadline_ns=(7 + timeout_ms) * MS)
    assert is_at_deadline(submission, (7 + from_ms) * MS)
    assert not is_at_deadline(submission, (7 + from_ms) * MS - 1)
