"""Schedulers in the test's own process, which misbehave on request."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from kvplane.common.listening import SERVER_OPTIONS
from kvplane.contract import wire
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.v1 import scheduler_pb2, scheduler_pb2_grpc

POLICY = PolicySettings("fcfs", long_prefill_token_threshold=3)


class Moody(scheduler_pb2_grpc.SchedulerServicer):
    """`fault` holds for one plan, `delay_s` and `edit` for all. Clear `thawed` to freeze it."""

    def __init__(self, host="127.0.0.1", port=0):
        self.fault, self.delay_s, self.edit = None, 0, lambda message: None
        self.thawed, self.segments = threading.Event(), []
        self.thawed.set()
        self._server = grpc.server(ThreadPoolExecutor(64), options=SERVER_OPTIONS)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.host, self.address = host, f"{host}:{self.port}"
        self._server.start()

    def close(self):
        self.thawed.set()
        self._server.stop(0).wait()

    def Decide(self, snapshots, context):
        for message in snapshots:
            self.thawed.wait()
            time.sleep(self.delay_s)
            plan = decide(wire.decode_snapshot(message), POLICY)
            fault, self.fault = self.fault, None
            if fault == "silent":
                continue
            if fault == "greedy":
                plan.rows.tokens[:] = 99
            elif fault == "failing":
                context.abort(grpc.StatusCode.INTERNAL, "out of order")
            answer = wire.encode_plan(plan)
            self.edit(answer)
            yield answer

    def Record(self, segment, context):
        self.thawed.wait()
        self.segments.append(segment.payload)
        return scheduler_pb2.Receipt()
