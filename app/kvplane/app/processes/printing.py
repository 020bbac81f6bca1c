"""A node with no ports, which completes the prompts of the command line."""

import asyncio
import json
import sys
from argparse import Namespace
from pathlib import Path

import uvloop

from kvplane.app.processes.node import running_node
from kvplane.common.errors import UserError
from kvplane.dataplane.frontend.auth.caller import identify
from kvplane.dataplane.frontend.auth.credentials import Rights
from kvplane.dataplane.frontend.engine_client import EngineLostError
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.request import Chat, GenerationRequest
from kvplane.dataplane.frontend.streams import TokenStream
from kvplane.dataplane.models.weights.source import ModelSource


def print_completions(args: Namespace, source: ModelSource, scheduler: str, spool: Path) -> int:
    args.max_num_queued_reqs = max(args.max_num_queued_reqs, len(args.prompts))
    return uvloop.run(_print_completions(args, source, scheduler, spool))


async def _print_completions(
    args: Namespace, source: ModelSource, scheduler: str, spool: Path
) -> int:
    async with running_node(args, source, scheduler, spool) as running:
        await running.load()
        starts = [running.node.start(_request(args, prompt)) for prompt in args.prompts]
        started = await asyncio.gather(*starts, return_exceptions=True)
        try:
            for stream in started:
                if isinstance(stream, BaseException):
                    raise stream
                await (_print_json if args.json else _print_text)(stream)
        except ApiError as error:
            if error.failure is Failure.UNAVAILABLE:
                raise EngineLostError from None
            which = f"Prompt {started.index(stream) + 1}: " if len(started) > 1 else ""
            raise UserError(f"{which}{error}") from None
    return 0


def _request(args: Namespace, prompt: str) -> GenerationRequest:
    return GenerationRequest(
        prompt=Chat([{"role": "user", "content": prompt}]) if args.chat else prompt,
        max_tokens=args.max_tokens,
        caller=identify(Rights(), ()),
        sampling={name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")},
        stop=tuple(args.stop),
    )


async def _print_text(stream: TokenStream) -> None:
    async for delta in stream.deltas():
        sys.stdout.write(delta.text)
        sys.stdout.flush()
    print()


async def _print_json(stream: TokenStream) -> None:
    whole = await stream.whole()
    fields = {name: getattr(whole, name) for name in ("text", "token_ids", "finish_reason")}
    print(json.dumps({"id": stream.id, **fields}))
