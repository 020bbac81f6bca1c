"""The node's link to a scheduler that misbehaves."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvplane.contract import wire
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.engine.decider import InProcess
from kvplane.dataplane.engine.remote import Remote
from kvplane.v1 import scheduler_pb2_grpc
from support.snapshots import snapshot, waiting

POLICY = PolicySettings("fcfs", long_prefill_token_threshold=3)


class Moody(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self):
        self.fault, self.released = None, threading.Event()

    def Decide(self, snapshots, context):
        for message in snapshots:
            plan = decide(wire.decode_snapshot(message), POLICY)
            fault, self.fault = self.fault, None
            if fault == "silent":
                self.released.wait()
            elif fault == "greedy":
                plan.rows.tokens[:] = 99
            elif fault == "failing":
                context.abort(grpc.StatusCode.INTERNAL, "out of order")
            yield wire.encode_plan(plan)


@pytest.mark.parametrize("fault", ["silent", "greedy", "failing"])
def test_the_node_decides_by_the_last_policy_and_then_returns_to_the_service(fault):
    scheduler, server = Moody(), grpc.server(ThreadPoolExecutor(4))
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    remote = Remote(address, 2, InProcess(decide, PolicySettings()))
    state = snapshot(waiting(5), kv_blocks=4)
    try:
        assert remote.wait_until_connected(30)
        scheduler.fault = fault
        plan, fallback = remote(state)
        assert (fallback, plan.policy, plan.rows.tokens.tolist()) == (True, POLICY, [5])
        assert remote.wait_until_connected(30)
        assert not remote(state).fallback
    finally:
        scheduler.released.set()
        remote.close()
        server.stop(0)
