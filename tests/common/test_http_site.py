"""A port with room for 8 connections, of which 7 may be busy."""

import asyncio
import socket
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import pytest
import uvloop
from aiohttp import web

from kvplane.common import http_site
from kvplane.common.descriptors import Room
from kvplane.common.http import https_context, start_http
from kvplane.common.http_site import Overflow
from kvplane.common.listening import bind
from kvplane.common.tls import Tls
from support.certificates import Authority

LONG = bytes(32 << 20)  # more than the kernel's buffers take


class Port:
    def __init__(self, folder, secure):
        self.secure = secure
        self._server_tls = self._client_tls = None
        if secure:
            authority = Authority(folder)
            tls = Tls(*map(str, authority.issue("server", "127.0.0.1")))
            self._server_tls = https_context(tls, 0)
            self._client_tls = authority.context()

    @asynccontextmanager
    async def serving(self):
        async def answer(request):
            if request.path == "/hold":
                await self.release.wait()
            return web.Response(body=LONG if request.path == "/long" else b"ok")

        self.release = asyncio.Event()
        app = web.Application()
        app.router.add_get("/{name}", answer)
        listener = bind("127.0.0.1", 0, "--port")
        self.address = listener.getsockname()
        overflow = Overflow(room=Room("HTTP", 8), body=b"{}", probes=["/probe"])
        runner = await start_http(app, listener, self._server_tls, 1, overflow)
        async with AsyncExitStack() as self._stack, asyncio.timeout(100):
            self._stack.push_async_callback(runner.cleanup)
            yield

    async def connect(self, handshake=True):
        tls = self._client_tls if handshake else None
        reader, writer = await asyncio.open_connection(*self.address, ssl=tls)
        self._stack.callback(lambda: writer.transport.abort())  # a writer closes once it is dropped
        return reader, writer

    async def get(self, path):
        """The response's head, and the reader that has its body."""
        reader, writer = await self.connect()
        writer.write(f"GET {path} HTTP/1.1\r\nhost: here\r\n\r\n".encode())
        return (await reader.readuntil(b"\r\n\r\n")).decode().lower(), reader


@pytest.fixture(params=[False, True], ids=["http", "https"])
def port(request, tmp_path):
    return Port(tmp_path, secure=request.param)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request, port):
    async def served(scenario):
        async with port.serving():
            await scenario()

    return lambda scenario: request.param(served(scenario))


@pytest.fixture
def dismiss_after(monkeypatch):
    """Until a test calls this, no stall of the machine makes a connection count as idle."""
    monkeypatch.setattr(http_site, "_IDLE_S", 100)
    return lambda seconds: monkeypatch.setattr(http_site, "_IDLE_S", seconds)


async def probe(port):
    """The port may dismiss the probe too, if this process stalls."""
    while True:
        try:
            if " 200 " in (await port.get("/probe"))[0]:
                return
        except (OSError, EOFError):
            continue


def test_surplus_requests_get_a_429_and_a_probe_is_served(port, run, dismiss_after):
    async def scenario():
        requests = asyncio.as_completed([port.get("/hold") for _ in range(30)])
        for _ in range(23):
            head, _ = await next(requests)
            assert head.startswith("http/1.1 429")
            assert "retry-after: 1" in head
        assert (await port.get("/probe"))[0].startswith("http/1.1 200")
        port.release.set()
        assert [(await each)[0].split()[1] for each in requests] == ["200"] * 7
        assert (await port.get("/other"))[0].startswith("http/1.1 200")

    run(scenario)


def test_silent_connections_make_way(port, run, dismiss_after):
    async def scenario():
        dismiss_after(0.05)
        silent = [await port.connect(handshake=False) for _ in range(20)]
        await probe(port)
        last_words = await silent[0][0].read()
        assert last_words.startswith(b"HTTP/1.1 429") != port.secure

    run(scenario)


def test_a_connection_that_is_kept_alive_makes_way_without_a_word(port, run, dismiss_after):
    async def scenario():
        dismiss_after(0.05)  # nobody is dismissed until the port is full
        _, kept = await port.get("/first")
        for _ in range(8):
            await port.connect(handshake=False)
        assert await kept.read() == b"ok"

    run(scenario)


def test_a_slow_reader_is_not_idle(port, run, dismiss_after):
    async def scenario():
        dismiss_after(0.05)
        _, slow = await port.get("/long")
        for _ in range(20):
            await port.connect(handshake=False)
        await probe(port)
        assert await slow.readexactly(len(LONG)) == LONG

    run(scenario)


@pytest.mark.parametrize("turns", range(2))
def test_a_request_that_has_arrived_is_answered(port, run, dismiss_after, turns):
    """The port fills after some turns of the loop, with the request unread, or read and waiting."""

    async def scenario():
        dismiss_after(0)
        reader, writer = await port.connect()
        writer.write(b"GET /first HTTP/1.1\r\nhost: here\r\n\r\n")
        await reader.readuntil(b"\r\n\r\nok")
        await asyncio.sleep(0.01)
        dismiss_after(100)
        writer.write(b"GET /second HTTP/1.1\r\nhost: here\r\n\r\n")
        for _ in range(turns):
            await asyncio.sleep(0)
        with ExitStack() as crowd:
            for _ in range(7):
                crowd.enter_context(socket.create_connection(port.address))
            assert (await reader.readuntil(b"\r\n\r\nok")).startswith(b"HTTP/1.1 200")

    run(scenario)


def test_a_request_that_never_ends_makes_way(port, run, dismiss_after):
    async def scenario():
        dismiss_after(0.05)
        reader, writer = await port.connect()
        writer.write(b"GET /unfinished")
        with ExitStack() as crowd:
            for _ in range(100):
                crowd.enter_context(socket.create_connection(port.address))
            assert (await reader.read()).startswith(b"HTTP/1.1 429")

    run(scenario)
