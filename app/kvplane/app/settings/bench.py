"""The flags of `bench`."""

from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from urllib.parse import urlsplit

from kvplane.app.settings.common import DEFAULT, add_json, json_object, seconds, whole_number
from kvplane.app.settings.simulation import add_part, rate

SYNTHETIC = {"requests": 60, "prompt_tokens": 128, "output_tokens": 64}


def _api_url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}/v1"
    raise ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8000")


def add_bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", type=_api_url, help="of a server with OpenAI's API")
    add("--model", metavar="NAME", help="(default: the first that the server lists)")
    # Not --api-key, or a node's own key in the environment would go to any server under load.
    add("--bearer", metavar="KEY", help="an API key to send")
    add("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    add(
        "--extra-body",
        metavar="JSON",
        type=json_object,
        default={},
        help='fields for every request; {"priority": null} leaves that one out',
    )
    add("--timeout", metavar="SECONDS", type=seconds, default=600, help="for a request" + DEFAULT)
    add("--classes", metavar="FILE", help="classes and their latency targets; requests take turns")
    add_json(parser, "print one JSON object")

    workload = parser.add_argument_group("workload")
    add = workload.add_argument
    add("--trace", metavar="FILE", help="as for `simulate` (default: made-up requests)")
    add_part(workload)
    for name, default in SYNTHETIC.items():
        flag = "--" + name.replace("_", "-")
        add(flag, metavar="N", type=whole_number(1), help=f"(default with no trace: {default})")
    add(
        "--rate",
        metavar="R",
        type=rate,
        help="requests a second (default: the trace's, or all at once)",
    )
    add("--concurrency", metavar="N", type=whole_number(1), help="the most requests in flight")
