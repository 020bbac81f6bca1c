"""Sends a trace's requests at their times, and scores the answers as the simulator does."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvplane.tools.bench.client import Client, RequestFailedError
from kvplane.tools.bench.workload import prompt_text
from kvplane.tools.simulator.attainment import Scoreboard
from kvplane.tools.traces.trace import NS_PER_S, Row, Trace


@dataclass
class Result:
    scoreboard: Scoreboard
    duration_s: float = 0.0
    completed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    latest_send_s: float = 0.0  # the most by which this client fell behind the trace
    failures: Counter[str] = field(default_factory=Counter)
    first_failures: dict[str, str] = field(default_factory=dict)


async def drive(
    client: Client,
    trace: Trace,
    result: Result,
    fields: dict[str, Any],
    concurrency: int | None,
    on_end: Callable[[], object],
) -> None:
    """With `concurrency`, a request's clock starts when it gets its turn."""
    run = secrets.token_hex(8)
    began_ns = time.monotonic_ns()
    turns = asyncio.Semaphore(concurrency or len(trace))

    async def send(row: Row) -> None:
        scoreboard = result.scoreboard
        # An output of 0 is the token that ends the text, and servers refuse a limit of 0.
        own = {"max_tokens": max(1, row.output_tokens), "priority": scoreboard.priority_of(row)}
        try:
            timing = await client.complete(prompt_text(row, run), own | fields)
        except RequestFailedError as error:
            result.failures[error.kind] += 1
            result.first_failures.setdefault(error.kind, str(error))
            scoreboard.note_failed(row)
        else:
            result.completed += 1
            result.prompt_tokens += timing.prompt_tokens or row.prompt_tokens
            result.output_tokens += timing.output_tokens
            row = row._replace(output_tokens=timing.output_tokens)
            scoreboard.note_completed(row, timing.first_token_ns, timing.last_token_ns)
        turns.release()
        on_end()

    async with asyncio.TaskGroup() as sending:
        for row in trace:
            due_ns = began_ns + row.arrival_ns
            await asyncio.sleep((due_ns - time.monotonic_ns()) / NS_PER_S)
            await turns.acquire()
            now_ns = time.monotonic_ns()
            if not concurrency:
                result.latest_send_s = max(result.latest_send_s, (now_ns - due_ns) / NS_PER_S)
            sending.create_task(send(row._replace(arrival_ns=now_ns)))
    result.duration_s = (time.monotonic_ns() - began_ns) / NS_PER_S
