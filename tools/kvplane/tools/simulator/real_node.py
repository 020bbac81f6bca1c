"""A real `kvplane serve` on loopback, and a client that notes when each token comes.

The client shares the node's cores, so it does as little as it can.
"""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp

from kvplane.common.child import Child
from kvplane.common.errors import UserError

_COMMAND_LINE = "kvplane.app.cli.main:run_as_child"
_LOOPBACK = "127.0.0.1"
_SERVING = re.compile(r":(\d+) \(gRPC: ")
_SETTINGS = ("KVPLANE_", "VLLM_API_KEY")
_COMMON_TOKEN_IDS = range(8, 256)  # every vocabulary has these
_STOP_TIMEOUT_S = 60
_LONGEST_EVENT_BYTES = 1 << 26


class RealNode(NamedTuple):
    url: str
    pool_tokens: int
    state_tokens: int  # of `pool_tokens`, what a request's recurrent state takes
    max_model_len: int


class NodeFailedError(Exception):
    pass


@contextmanager
def real_node(
    model: str, flags: Sequence[str], log_path: Path | None = None, db: str | None = None
) -> Iterator[RealNode]:
    # The variables of the machine's own node, such as its key, are not for this one.
    env = {name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)}
    with TemporaryDirectory(prefix="kvplane-") as scratch:
        log_path = log_path or Path(scratch, "log")
        command = ["serve", *flags]
        command += ["--host", _LOOPBACK, "--port", "0", "--grpc-port", "0"]
        command += ["--db", db or f"sqlite:///{scratch}/audit.db", "--spool", f"{scratch}/spool"]
        with log_path.open("wb") as log:
            child = Child(_COMMAND_LINE, [*command, "--", model], output=log, env=env)
        try:
            yield _await_serving(child, log_path)
        except NodeFailedError as error:
            last_words = log_path.read_text(errors="replace").strip()
            if child.process.poll() == 2:  # the user's mistake, which `serve` has put in words
                raise UserError(last_words.rpartition("kvplane: ")[2]) from None
            raise UserError(f"The node failed: {error}. Its log says:\n{last_words}") from None
        finally:
            child.stop(_STOP_TIMEOUT_S)


def _await_serving(child: Child, log_path: Path) -> RealNode:
    while not (serving := _SERVING.search(log_path.read_text(errors="replace"))):
        if (status := child.process.poll()) is not None:
            raise NodeFailedError(f"it ended with status {status}")
        time.sleep(0.2)
    try:
        return asyncio.run(_describe(f"http://{_LOOPBACK}:{serving[1]}"))
    except (aiohttp.ClientError, TimeoutError):
        raise NodeFailedError("it stopped answering") from None


async def _describe(url: str) -> RealNode:
    timeout = aiohttp.ClientTimeout(total=10)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        metrics = await (await session.get("/metrics")).text()
        models = await (await session.get("/v1/models")).json()
    pool = dict(re.findall(r'\b(block_size|num_gpu_blocks|state_blocks)="(\d+)"', metrics))
    return RealNode(
        url=url,
        pool_tokens=int(pool["block_size"]) * int(pool["num_gpu_blocks"]),
        state_tokens=int(pool["block_size"]) * int(pool["state_blocks"]),
        max_model_len=models["data"][0]["max_model_len"],
    )


class Stream:
    """A streamed completion of a random prompt. It starts at once, and runs to `max_tokens`."""

    def __init__(
        self, node: RealNode, prompt_tokens: int, max_tokens: int, temperature: float = 0.0
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.token_times_ns: list[int] = []
        body = {
            "prompt": random.choices(_COMMON_TOKEN_IDS, k=prompt_tokens),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "ignore_eos": True,
            "stream": True,
            "return_token_ids": True,
        }
        self._news = asyncio.Event()
        self.sent_ns = time.monotonic_ns()
        self._task = asyncio.create_task(self._read(node.url, body))
        self._task.add_done_callback(lambda _: self._news.set())

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def reach(self, tokens: int) -> None:
        """Wait until this many tokens have come, or the stream has ended."""
        while len(self.token_times_ns) < tokens and not self.ended:
            self._news.clear()
            await self._news.wait()
        if self.ended:
            self._task.result()

    async def close(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    async def _read(self, url: str, body: dict[str, object]) -> None:
        try:
            async with aiohttp.request(
                "POST",
                f"{url}/v1/completions",
                json=body,
                timeout=aiohttp.ClientTimeout(),  # none
                read_bufsize=_LONGEST_EVENT_BYTES,
            ) as response:
                await self._read_events(response.content)
        except aiohttp.ClientError as error:
            raise NodeFailedError(f"a request broke off ({error})") from None

    async def _read_events(self, lines: aiohttp.StreamReader) -> None:
        async for line in lines:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith((b"data: ", b"{")):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise NodeFailedError(f"it answered {event['error']['message']!r}")
                self.token_times_ns += [time.monotonic_ns()] * len(event["choices"][0]["token_ids"])
                self._news.set()
        raise NodeFailedError("a response ended early")
