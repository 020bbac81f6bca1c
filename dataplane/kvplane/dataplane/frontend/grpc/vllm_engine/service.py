"""The service's methods. All but HealthCheck answer only a caller that may be served."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NoReturn

import grpc
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.grpc.calls import Context, answering, start, when_done
from kvplane.dataplane.frontend.grpc.vllm_engine import generate, media, model
from kvplane.dataplane.frontend.grpc.vllm_engine.aborts import Call, Calls
from kvplane.dataplane.frontend.grpc.vllm_engine.cache_feed import CacheFeed, Subscriber
from kvplane.dataplane.frontend.grpc.vllm_engine.load import LoadTracker
from kvplane.dataplane.protocol.messages import Ready

SERVICE: str = pb.DESCRIPTOR.services_by_name["VllmEngine"].full_name

_HEARTBEAT_S = 1.0
_LOAD_INTERVAL_S = 0.02


def add_service(
    server: grpc.aio.Server, engine: EngineClient, authenticator: Authenticator
) -> None:
    """Call this before the model loads."""
    add: Any = vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server
    add(_VllmEngine(engine, authenticator), server)


class _VllmEngine:
    def __init__(self, engine: EngineClient, authenticator: Authenticator) -> None:
        self._engine = engine
        self._authenticator = authenticator
        self._calls = Calls()
        self._load = LoadTracker(engine.preparer)
        self._feed = CacheFeed(engine.list_cache)
        engine.observers += [self._load, self._feed]
        self._started_at = time.monotonic()
        self._version = f"kvplane {version('kvplane')}"
        self._tokenizer: list[common_pb2.GetTokenizerChunk] = []
        self._zipping = asyncio.Lock()

    async def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        """Nothing is sent before the first token. Until then smg retries, and cancels at once."""
        async with answering(self._authenticator, context) as caller:
            asked = generate.generation_request(request, context, caller)
            call = Call(caller.with_body(asked.claims).tenant)
            self._calls.add(asked.alias, call)
            when_done(lambda: self._calls.remove(asked.alias, call))
            n = request.sampling_params.n or 1
            choices = await call.attach(start(self._engine, asked, n, context))
            if choices is None:
                for index in range(n):
                    yield generate.aborted_before_its_start(index)
                return
            async for response in generate.responses(choices, request.stream):
                yield response

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        """The answer is always the same, so it tells nothing of other tenants' ids."""
        async with answering(self._authenticator, context) as caller:
            for request_id in request.request_ids:
                self._calls.abort(request_id, caller)
            return pb.AbortResponse()

    async def HealthCheck(self, request: object, context: Context) -> pb.HealthCheckResponse:
        trouble = self._engine.trouble
        return pb.HealthCheckResponse(healthy=not trouble, message=trouble)

    async def GetModelInfo(self, request: object, context: Context) -> pb.GetModelInfoResponse:
        async with answering(self._authenticator, context):
            return model.model_info(self._engine, await self._load.ready())

    async def GetServerInfo(self, request: object, context: Context) -> pb.GetServerInfoResponse:
        async with answering(self._authenticator, context):
            ready = await self._load.ready()
            return pb.GetServerInfoResponse(
                server_type="vllm-grpc",  # the protocol's name, by which gateways know it
                active_requests=self._load.in_flight,
                last_receive_timestamp=self._load.last_arrival,
                uptime_seconds=time.monotonic() - self._started_at,
                data_parallel_size=1,
                kv_cache_dtype=ready.kv_cache_dtype,
                block_size=ready.block_size,
                max_num_seqs=ready.max_num_seqs,
                # Or smg would write the thought into its own grammar too.
                constrained_decoding_start="after_reasoning",
                **media.server_info(self._engine, ready),
            )

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        async with answering(self._authenticator, context):
            if request.dp_rank:
                raise invalid("dp_rank", f"dp_rank is {request.dp_rank}, but a node has only 0.")
            ready = self._engine.require_open().ready
            return pb.GetLoadsResponse(
                timestamp=datetime.now(UTC).isoformat(),
                version=self._version,
                dp_rank_count=1,
                loads=[self._load.polled(ready)],
            )

    async def GetTokenizer(
        self, request: object, context: Context
    ) -> AsyncIterator[common_pb2.GetTokenizerChunk]:
        async with answering(self._authenticator, context):
            async with self._zipping:
                if not self._tokenizer:
                    engine = self._engine
                    self._tokenizer = await asyncio.to_thread(
                        model.tokenizer_chunks, engine.tokenizer, engine.settings.image_processor
                    )
            for chunk in self._tokenizer:
                yield chunk

    async def SubscribeKvEvents(
        self, request: common_pb2.SubscribeKvEventsRequest, context: Context
    ) -> AsyncIterator[common_pb2.KvEventBatch]:
        async with answering(self._authenticator, context) as caller:
            if not caller.rights.gateway:
                message = "KV events hold every tenant's prompts. Use a gateway's credential."
                raise ApiError(Failure.FORBIDDEN, message)
            ready = self._engine.require_open().ready
            subscriber = self._feed.subscribe(ready)
            when_done(lambda: self._feed.unsubscribe(subscriber))
            async for batch in self._batches(request, subscriber, ready):
                yield batch

    async def _batches(
        self, request: common_pb2.SubscribeKvEventsRequest, subscriber: Subscriber, ready: Ready
    ) -> AsyncIterator[common_pb2.KvEventBatch]:
        """Numbers go on from the subscriber's own, which the first event, a clear, makes right."""
        number = request.start_sequence_number
        event_ids = itertools.count(1)
        for sample in itertools.count(1):
            self._engine.require_open()  # an open stream would hold up the node's exit
            subscriber.news.clear()
            events = subscriber.take()
            if events:
                number = (number + 1) % 2**64
            for event in events:
                event.event_id = next(event_ids)
            if number or request.load_records_before_first_batch:
                load = self._load.pushed(ready)
                load.sample = sample
                load.load_only = not events
                yield common_pb2.KvEventBatch(
                    sequence_number=number, timestamp=time.time(), events=events, load=load
                )
            if not subscriber.behind:
                await asyncio.sleep(_LOAD_INTERVAL_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(subscriber.news.wait(), _HEARTBEAT_S)

    async def _unsupported(self, request: object, context: Context) -> NoReturn:
        async with answering(self._authenticator, context):
            message = "kvplane has no embeddings, no profiler and no call that empties its cache."
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, message)

    Embed = FlushCache = StartProfile = StopProfile = _unsupported
