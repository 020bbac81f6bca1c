"""`kvplane bench`"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import aiohttp
from tqdm import tqdm

from kvplane.app.settings.tools import (
    SYNTHETIC_OUTPUT_TOKENS,
    SYNTHETIC_PROMPT_TOKENS,
    SYNTHETIC_REQUESTS,
    BenchSettings,
)
from kvplane.common.errors import UserError
from kvplane.common.terminal import printable
from kvplane.tools.bench.client import Client
from kvplane.tools.bench.driver import Result, drive
from kvplane.tools.bench.workload import synthetic
from kvplane.tools.simulator.attainment import Scoreboard
from kvplane.tools.simulator.summary import class_table
from kvplane.tools.traces.source import Hints
from kvplane.tools.traces.trace import Trace, at_rate
from kvplane.tools.traces.trace_file import read_trace

_NOTICEABLY_LATE_S = 0.1


def run(settings: BenchSettings) -> int:
    trace = _workload(settings)
    result = Result(Scoreboard(trace, settings.classes))
    asyncio.run(_load(settings, trace, result))
    print(json.dumps(_as_json(trace, result)) if settings.json else _in_words(trace, result))
    if result.latest_send_s > _NOTICEABLY_LATE_S:
        print(
            f"This client sent a request {result.latest_send_s:.2f} s late, so the load was "
            "smoother than asked. Give it a core of its own, or lower --rate.",
            file=sys.stderr,
        )
    return 0 if result.completed else 1


def _workload(settings: BenchSettings) -> Trace:
    if not settings.trace:
        return synthetic(
            requests=settings.requests or SYNTHETIC_REQUESTS,
            prompt_tokens=settings.prompt_tokens or SYNTHETIC_PROMPT_TOKENS,
            output_tokens=settings.output_tokens or SYNTHETIC_OUTPUT_TOKENS,
            rate=settings.rate,
        )
    if settings.prompt_tokens or settings.output_tokens:
        raise UserError("A trace has its own sizes. Leave out --prompt-tokens and --output-tokens.")
    hints = Hints(**vars(settings.trace_format))
    trace = read_trace(Path(settings.trace), hints, settings.part, settings.requests)
    return at_rate(trace, settings.rate) if settings.rate else trace


async def _load(settings: BenchSettings, trace: Trace, result: Result) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {settings.bearer}"} if settings.bearer else None,
        timeout=aiohttp.ClientTimeout(total=settings.timeout),
        read_bufsize=1 << 20,
    ) as session:
        client = Client(session, settings.url, settings.chat)
        fields = {"model": settings.model or await client.first_model(), "ignore_eos": True}
        fields |= settings.extra_body or {}
        with tqdm(total=len(trace), unit=" requests", leave=False, disable=None) as bar:
            await drive(client, trace, result, fields, settings.concurrency, bar.update)


def _as_json(trace: Trace, result: Result) -> dict[str, Any]:
    return {
        "requests": len(trace),
        "completed": result.completed,
        "failed": result.failures,
        "duration_s": result.duration_s,
        "prompt_tokens": result.prompt_tokens,
        "output_tokens": result.output_tokens,
        "output_tokens_per_s": result.output_tokens / result.duration_s,
        **result.scoreboard.as_json(),
    }


def _in_words(trace: Trace, result: Result) -> str:
    lines = [
        f"{result.completed:,} of {len(trace):,} requests completed in {result.duration_s:,.1f} s, "
        f"with {result.prompt_tokens:,} prompt tokens and {result.output_tokens:,} output tokens "
        f"({result.output_tokens / result.duration_s:,.1f} a second)."
    ]
    lines += [
        f"{count:,} failed with {kind}. The first: {printable(result.first_failures[kind])}"
        for kind, count in result.failures.most_common()
    ]
    return "\n".join([*lines, "", *class_table(result.scoreboard)])
