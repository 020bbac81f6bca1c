"""Many streaming clients at once, half over HTTP and half over gRPC.

A stream is completed (every token and a finish reason) or refused (before any token, with a time
to try again). Anything else raises AssertionError.
"""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, closing
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc

from kvplane.v1 import inference_pb2, inference_pb2_grpc

_TIMEOUT_S = 300


class Result(NamedTuple):
    tier: str
    first_token_s: float | None  # None if it was refused
    per_token_s: float = 0


class _RefusedError(Exception):
    """Its argument is the seconds to wait."""


class Crowd:
    def __init__(self, node, output_tokens, tenants=10):
        self.results = []
        self._node, self._output_tokens, self._tenants = node, output_tokens, tenants
        self._rng = random.Random(0)

    def run(self, clients, go_on, ramp_s=0):
        """`clients` has a number for each tier. Each sends requests while `go_on()` holds.

        They begin at even intervals over `ramp_s`.
        """

        async def everyone():
            options = [("grpc.enable_http_proxy", 0)]
            async with grpc.aio.insecure_channel(self._node.grpc_address, options) as channel:
                self._stub = inference_pb2_grpc.InferenceStub(channel)
                await asyncio.gather(
                    *(
                        self._client(
                            tier,
                            self._over_grpc if number % 2 else self._over_http,
                            go_on,
                            ramp_s * number / count,
                        )
                        for tier, count in clients.items()
                        for number in range(count)
                    )
                )

        asyncio.run(everyone())
        return self

    def completed(self, tier):
        return [r for r in self.results if r.tier == tier and r.first_token_s is not None]

    def refused(self, tier):
        return [r for r in self.results if r.tier == tier and r.first_token_s is None]

    async def _client(self, tier, call, go_on, delay_s):
        await asyncio.sleep(delay_s)
        while go_on():
            prompt = [1] * 16 + self._rng.choices(range(100), k=48)
            tenant = f"tenant-{self._rng.randrange(self._tenants)}"
            try:
                async with (
                    asyncio.timeout(_TIMEOUT_S),
                    aclosing(call(prompt, tier, tenant)) as stream,
                ):
                    self.results.append(await self._read(tier, stream))
            except _RefusedError as refusal:
                self.results.append(Result(tier, None))
                await asyncio.sleep(refusal.args[0] * self._rng.uniform(1, 2))

    async def _read(self, tier, stream: AsyncIterator[tuple[int, str | None]]):
        sent, first, tokens, finish = time.monotonic(), None, 0, None
        async for count, reason in stream:
            assert not finish, "more came after the end"
            first, tokens, finish = first or time.monotonic(), tokens + count, reason
        assert (tokens, finish) == (self._output_tokens, "length")
        return Result(tier, first - sent, (time.monotonic() - first) / max(1, tokens - 1))

    def _fields(self, tier):
        return {"max_tokens": self._output_tokens, "ignore_eos": True, "service_tier": tier}

    async def _over_grpc(self, prompt, tier, tenant):
        fields = self._fields(tier) | {"token_ids": {"ids": prompt}, "tenant": tenant}
        response = None
        try:
            async for response in self._stub.Generate(inference_pb2.GenerateRequest(**fields)):
                yield len(response.token_ids), response.finish_reason
        except grpc.aio.AioRpcError as error:
            if response or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise AssertionError(error) from None
            raise _RefusedError(int(error.trailing_metadata()["retry-after"])) from None

    async def _over_http(self, prompt, tier, tenant):
        """By hand, since a client library's pool would cost more CPU than the node does."""
        fields = self._fields(tier) | {"prompt": prompt, "stream": True, "return_token_ids": True}
        body, url = json.dumps(fields), urlsplit(self._node.url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        with closing(writer):
            writer.write(
                f"POST /v1/completions HTTP/1.1\r\nhost: node\r\nconnection: close\r\n"
                f"content-type: application/json\r\nx-kvplane-tenant: {tenant}\r\n"
                f"content-length: {len(body)}\r\n\r\n{body}".encode()
            )
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
            if status.split()[1] == "429":
                raise _RefusedError(int(dict(line.split(": ", 1) for line in lines)["retry-after"]))
            assert status.split()[1] == "200", status
            started = False
            async for line in reader:  # no event spans two chunks
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if error := event.get("error"):
                    # A request that is shed after its status was sent is told in the stream.
                    assert (error["code"], started) == (429, False), error
                    raise _RefusedError(1)
                started, [choice] = True, event["choices"]
                yield len(choice["token_ids"]), choice["finish_reason"]
