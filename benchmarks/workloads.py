"""Three workloads over streamed /v1/completions. Each returns tokens per second."""

import asyncio
import json
import random
import time
from dataclasses import dataclass

import httpx
from servers import SLOTS, Server

PROMPT_TOKENS = 128
OUTPUT_TOKENS = 64
LONG_PROMPT_TOKENS = 2048
TOKEN_IDS = range(1000, 30_000)  # clear of special tokens and single bytes


@dataclass(frozen=True)
class Completion:
    text: str
    sent: float
    first_token: float
    last_token: float


@dataclass(frozen=True)
class Client:
    server: Server
    http: httpx.AsyncClient
    chance: random.Random

    def prompt(self, length: int) -> list[int]:
        return self.chance.choices(TOKEN_IDS, k=length)

    async def complete(self, prompt: list[int] | str, max_tokens: int) -> Completion:
        request = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.server.request_fields,
        }
        text, times, usage = "", [], {}
        url, sent = f"{self.server.url}/v1/completions", time.perf_counter()
        async with self.http.stream("POST", url, json=request) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                usage = event.get("usage") or usage
                if event.get("choices"):
                    times.append(time.perf_counter())
                    text += event["choices"][0]["text"]
        whole_prompt = isinstance(prompt, str) or usage.get("prompt_tokens") == len(prompt)
        if usage.get("completion_tokens") != max_tokens or not whole_prompt:
            raise RuntimeError(f"{self.server.name} did other work than was asked: {usage}")
        return Completion(text, sent, times[0], times[-1])


async def one_stream(client: Client) -> float:
    completion = await client.complete(client.prompt(PROMPT_TOKENS), OUTPUT_TOKENS)
    return (OUTPUT_TOKENS - 1) / (completion.last_token - completion.first_token)


async def many_streams(client: Client) -> float:
    completions = await asyncio.gather(
        *(client.complete(client.prompt(PROMPT_TOKENS), OUTPUT_TOKENS) for _ in range(SLOTS))
    )
    elapsed = max(c.last_token for c in completions) - min(c.sent for c in completions)
    return SLOTS * OUTPUT_TOKENS / elapsed


async def prefill(client: Client) -> float:
    completion = await client.complete(client.prompt(LONG_PROMPT_TOKENS), 1)
    return LONG_PROMPT_TOKENS / (completion.first_token - completion.sent)


WORKLOADS = {
    "One stream": one_stream,
    f"{SLOTS} streams": many_streams,
    f"Prefill of {LONG_PROMPT_TOKENS:,}": prefill,
}
