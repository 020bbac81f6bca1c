"""The node's load, as a gateway weighs it against other nodes'."""

import asyncio
import time
from collections.abc import Mapping

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvplane.dataplane.frontend.preparing import Preparer
from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.messages import Ended, Ready, Report

_RATE_WINDOW_S = 1.0
_INT32_MAX = 2**31 - 1


class LoadTracker(Observer):
    def __init__(self, preparer: Preparer) -> None:
        self.in_flight = 0
        self.last_arrival = 0.0  # on the wall clock
        self._preparer = preparer
        self._loaded = asyncio.Event()
        self._ready: Ready | None = None
        self._report: Report | None = None
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._prefilling: dict[str, int] = {}  # the prompt tokens of those with no output yet
        self._prefilling_tokens = 0
        self._heard_at = 0.0
        self._window_start = 0.0
        self._window_tokens = 0
        self._tokens_per_s = 0.0

    async def ready(self) -> Ready:
        """Wait for the model. A gateway asks about it once, and keeps the answer."""
        await self._loaded.wait()
        assert self._ready is not None
        return self._ready

    def note_ready(self, ready: Ready) -> None:
        self._ready = ready
        self._loaded.set()

    def note_start(self, stream: TokenStream) -> None:
        if not self.in_flight:
            self._heard_at = self._window_start = time.monotonic()
            self._window_tokens = 0
        self.in_flight += 1
        self.last_arrival = time.time()
        self._prefilling[stream.id] = len(stream.prompt)
        self._prefilling_tokens += len(stream.prompt)

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        self._report = report
        self._heard_at = time.monotonic()
        self._prompt_tokens += report.prompt_tokens
        self._cached_tokens += report.cached_tokens
        if self._prefilling:
            for request_id in self._prefilling.keys() & report.yielded:
                self._prefilling_tokens -= self._prefilling.pop(request_id)
        self._window_tokens += len(report.tokens)
        elapsed_s = self._heard_at - self._window_start
        if elapsed_s >= _RATE_WINDOW_S:
            self._tokens_per_s = self._window_tokens / elapsed_s
            self._window_start = self._heard_at
            self._window_tokens = 0

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        self.in_flight -= 1
        self._prefilling_tokens -= self._prefilling.pop(end.id, 0)

    def pushed(self, ready: Ready) -> common_pb2.EngineLoad:
        """Cached blocks that nobody holds count as free."""
        load = common_pb2.EngineLoad(
            max_running_requests=ready.max_num_seqs,
            max_total_num_tokens=min(ready.kv_blocks * ready.block_size, _INT32_MAX),
            cache_hit_rate=self._cached_tokens / max(1, self._prompt_tokens),
            waiting_requests=self._preparer.waiting.total(),
            waiting_uncached_tokens=0,
            prefill_pending_tokens=min(self._prefilling_tokens, _INT32_MAX),
            engine_reports_steps=True,
        )
        if report := self._report:
            used = ready.kv_blocks - report.free_blocks
            load.running_requests = report.running
            load.waiting_requests += sum(report.waiting.values()) + sum(report.compiling.values())
            load.waiting_uncached_tokens = min(report.waiting_tokens, _INT32_MAX)
            load.token_usage = load.active_token_usage = used / ready.kv_blocks
            load.num_used_tokens = min(used * ready.block_size, _INT32_MAX)
        if self.in_flight:
            load.gen_throughput = self._tokens_per_s
            load.engine_silence_ms = int((time.monotonic() - self._heard_at) * 1000)
        return load

    def polled(self, ready: Ready) -> pb.SchedulerLoad:
        load = self.pushed(ready)
        return pb.SchedulerLoad(
            num_running_reqs=load.running_requests,
            num_waiting_reqs=load.waiting_requests,
            num_total_reqs=load.running_requests + load.waiting_requests,
            num_waiting_uncached_tokens=load.waiting_uncached_tokens,
            num_used_tokens=load.num_used_tokens,
            max_total_num_tokens=load.max_total_num_tokens,
            max_running_requests=load.max_running_requests,
            token_usage=load.token_usage,
            utilization=load.token_usage,
            gen_throughput=load.gen_throughput,
            cache_hit_rate=load.cache_hit_rate,
        )
