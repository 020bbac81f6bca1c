"""What the calls of every gRPC service share: statuses, deadlines and cancellation."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from kvplane.dataplane.frontend.auth.caller import Caller, identify
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.request import SAMPLING_NAMES, Constraint, GenerationRequest
from kvplane.dataplane.frontend.streams import Choices
from kvplane.dataplane.frontend.validation import MAX_TIMEOUT_MS

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def answering(authenticator: Authenticator, context: Context) -> AsyncIterator[Caller]:
    """Yield the caller if it may be served. An ApiError ends the call with its status."""
    metadata: Any = context.invocation_metadata() or ()
    try:
        yield identify(authenticator.grpc_rights(context), metadata)
    except ApiError as error:
        trailers = error.headers
        if error.retry_after_s:
            trailers["grpc-retry-pushback-ms"] = str(1000 * error.retry_after_s)
        try:
            await context.abort(error.failure.grpc_status, str(error), tuple(trailers.items()))
        except grpc.aio.AbortError as abort:
            when_done(partial(_let_go, abort))
            raise


def _let_go(abort: BaseException) -> None:
    """The call keeps it, and through its frames it would keep the call and the prompt."""
    abort.__traceback__ = abort.__context__ = None


async def write(context: Context, message: object) -> None:
    """A write can fail before gRPC has noticed that the caller left, which it logs as our fault."""
    try:
        await context.write(message)
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


def when_done(tidy: Callable[[], None]) -> None:
    """Call this however the call ends, even if its generator is never resumed.

    The context's `add_done_callback` would tie each call into a cycle.
    """
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: tidy())


async def start(
    engine: EngineClient, request: GenerationRequest, n: int, context: Context
) -> Choices:
    """Queue choices that last no longer than the call."""
    choices = await engine.start_choices([request], n or 1)
    when_done(choices.abort)
    context.set_trailing_metadata((("x-request-id", choices.id),))
    return choices


def timeout_ms(context: Context, asked: int | None = None) -> int | None:
    """The sooner of the call's deadline and the request's own."""
    remaining_s = context.time_remaining()
    if remaining_s is None:
        return asked
    remaining = min(int(remaining_s * 1000), MAX_TIMEOUT_MS)
    return remaining if asked is None else min(asked, remaining)


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def constraint_of(message: Any) -> Constraint | None:
    """Both services have a oneof `constraint`, whose fields are named as its kinds are."""
    kind = message.WhichOneof("constraint")
    match kind:
        case None:
            return None
        case "json_object":
            return Constraint(kind, param=kind) if message.json_object else None
        case "choice":
            return Constraint(kind, choices=tuple(message.choice.choices), param=kind)
    return Constraint(kind, getattr(message, kind), param=kind)


def sampling_of(message: Message) -> dict[str, Any]:
    """The sampling parameters that are set. Without presence, a field that is 0 is not."""
    return {
        field.name: value for field, value in message.ListFields() if field.name in SAMPLING_NAMES
    }


def common_fields(message: Any) -> dict[str, Any]:
    """The other fields of GenerationRequest that both services spell alike."""
    return {
        "max_tokens": optional(message, "max_tokens"),
        "truncate_prompt_tokens": optional(message, "truncate_prompt_tokens"),
        "logit_bias": dict(message.logit_bias),
        "constraint": constraint_of(message),
        "logprobs": optional(message, "logprobs"),
        "prompt_logprobs": optional(message, "prompt_logprobs"),
        "stop": tuple(message.stop),
        "stop_token_ids": tuple(message.stop_token_ids),
        "ignore_eos": message.ignore_eos,
        "include_stop_str_in_output": message.include_stop_str_in_output,
    }
