"""One streamed request to an OpenAI-compatible server, timed."""

import json
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from aiohttp.http import HttpProcessingError

from kvplane.common.errors import UserError

_LONGEST_COMPLAINT = 300


class RequestFailedError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(" ".join(detail.split())[:_LONGEST_COMPLAINT])
        self.kind = kind


class Timing(NamedTuple):
    first_token_ns: int
    last_token_ns: int
    prompt_tokens: int | None  # None if the server reports no usage
    output_tokens: int


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str  # up to and including /v1
    chat: bool

    async def first_model(self) -> str:
        try:
            async with self.session.get(f"{self.url}/models") as response:
                if response.status in (401, 403):
                    raise UserError(
                        f"{self.url} refuses the request. Give a valid key with --bearer."
                    )
                response.raise_for_status()
                return str((await response.json(content_type=None))["data"][0]["id"])
        except aiohttp.ClientConnectorCertificateError as error:
            raise UserError(
                f"Cannot trust {self.url}: {error.certificate_error}. Use the name that its "
                "certificate has, and set SSL_CERT_FILE to the file of its authority."
            ) from None
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            if isinstance(error.__cause__, HttpProcessingError):
                raise UserError(
                    f"{self.url} does not answer in HTTP/1.1. Give the HTTP port, not gRPC's."
                ) from None
            raise UserError(
                f"Cannot list the models at {self.url}: {str(error) or 'no answer in time'}. "
                "Check the URL and that the server is up, or name the model with --model."
            ) from None

    async def complete(self, prompt: str, fields: dict[str, Any]) -> Timing:
        body = {"stream": True, "stream_options": {"include_usage": True}} | fields
        body |= (
            {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        )
        route = "chat/completions" if self.chat else "completions"
        try:
            sent = {name: value for name, value in body.items() if value is not None}
            async with self.session.post(f"{self.url}/{route}", json=sent) as response:
                if response.status != 200:
                    detail = await response.text(errors="replace")
                    raise RequestFailedError(f"HTTP {response.status}", detail)
                return await _read_events(response)
        except TimeoutError:
            raise RequestFailedError("timeout", "It took longer than --timeout.") from None
        except aiohttp.ClientError as error:
            raise RequestFailedError("connection", str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailedError("bad response", f"It is not OpenAI's form: {error}") from None


async def _read_events(response: aiohttp.ClientResponse) -> Timing:
    times: list[int] = []
    usage: dict[str, int] = {}
    finished_ns = 0
    async for line in response.content:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise RequestFailedError("error in the stream", json.dumps(event["error"]))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            # A chat stream may open with the role alone, long before the first token.
            delta = choice.get("delta") or {}
            if "role" not in delta or any(value for key, value in delta.items() if key != "role"):
                times.append(time.monotonic_ns())
            if choice.get("finish_reason"):
                finished_ns = time.monotonic_ns()
    if not finished_ns:
        raise RequestFailedError("cut short", "The stream ended with no finish_reason.")
    return Timing(
        first_token_ns=min([*times, finished_ns]),
        last_token_ns=finished_ns,
        prompt_tokens=usage.get("prompt_tokens"),
        output_tokens=usage.get("completion_tokens", len(times)),
    )
