"""Which model to load, and how to run it."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvplane.app.settings.common import (
    DEFAULT,
    add_json,
    byte_size,
    json_object,
    length_or_auto,
    seconds,
    whole_number,
)

if TYPE_CHECKING:
    from kvplane.dataplane.models.weights.source import ModelSource
    from kvplane.dataplane.runner.options import ModelOptions

_MOST_RANKS = 64


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.9")


def add_model(parser: ArgumentParser) -> None:
    add = _add_shape(parser)
    add("--tokenizer", help="a Hugging Face name, or a folder (default: the model's own)")
    add("--tokenizer-revision", metavar="REVISION", help="a branch, tag or commit of --tokenizer")
    add(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="dummy makes random weights, to time a model from its config (default: safetensors)",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--kernels",
        choices=["auto", "cpu", "cuda", "reference"],
        default="auto",
        help="naming a back end makes its failure fatal (default: the fastest that works)",
    )
    add("--enforce-eager", action="store_true", help="use no CUDA graphs")
    add(
        "--kv-cache-memory-bytes",
        metavar="SIZE",
        type=byte_size,
        help="the KV pool of each rank, such as 20GiB (default: sized from free memory)",
    )
    add(
        "--distributed-timeout-seconds",
        metavar="SECONDS",
        type=seconds,
        default=60,
        help="how long a rank may be silent before the node gives up" + DEFAULT,
    )


def _add_shape(parser: ArgumentParser) -> Any:
    """What `fit` shares with the commands that run a model."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", metavar="DIR", help="where to keep downloads (default: the hub's cache)")
    add("--hf-token", metavar="TOKEN", nargs="?", help="for gated models (default: HF_TOKEN)")
    add("--hf-overrides", metavar="JSON", type=json_object, help="replace fields of config.json")
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16", "float", "half"],
        default="auto",
        help="of weights and KV (default: the checkpoint's)",
    )
    add(
        "--tensor-parallel-size",
        "-tp",
        metavar="N",
        type=whole_number(1, _MOST_RANKS),
        default=1,
        help="split the model over this many GPUs, or CPU processes" + DEFAULT,
    )
    add(
        "--gpu-memory-utilization",
        metavar="SHARE",
        type=_share,
        default=0.9,
        help="of a GPU's memory, for weights, activations and KV together" + DEFAULT,
    )
    return add


def add_fit(parser: ArgumentParser) -> None:
    _add_shape(parser)
    add = parser.add_argument
    add("--memory", metavar="SIZE", type=byte_size, required=True, help="of each GPU, as 80GiB")
    meaning = "longest request (default: the model's, or what the pool holds)"
    add("--max-model-len", metavar="N", type=length_or_auto, help=meaning)
    for flag, default, meaning in (
        ("--request-tokens", None, "prompt plus output of a request (default: several lengths)"),
        ("--block-size", 16, "tokens in a KV block" + DEFAULT),
        ("--max-num-seqs", 256, "requests that may hold KV at once" + DEFAULT),
        ("--max-num-batched-tokens", 2048, "tokens in one step" + DEFAULT),
    ):
        add(flag, metavar="N", type=whole_number(1), default=default, help=meaning)
    add_json(parser, "print one JSON object")


def model_options(args: Namespace) -> "ModelOptions":
    import msgspec

    from kvplane.dataplane.runner.options import ModelOptions

    return msgspec.convert(vars(args), ModelOptions)


def fetch(args: Namespace) -> "ModelSource":
    from kvplane.dataplane.models.weights.source import TOKENIZER_FILES, Hub, fetch_model

    hub, tokenizer = Hub(args.download_dir, args.hf_token), None
    if args.tokenizer or args.tokenizer_revision:
        name = args.tokenizer or args.model
        revision = args.tokenizer_revision or (args.revision if name == args.model else None)
        tokenizer = hub.find(name, revision, TOKENIZER_FILES)
    return fetch_model(
        args.model,
        args.revision,
        hub=hub,
        options=model_options(args),
        tokenizer_folder=tokenizer,
        max_model_len=vars(args).get("max_model_len"),
    )


def as_flags(args: Namespace) -> list[str]:
    """The model's flags that differ from their defaults, but for the token, which is a secret."""
    add_model(parser := ArgumentParser())
    flags = []
    for name, default in vars(parser.parse_args(["MODEL"])).items():
        if name not in ("model", "hf_token") and (value := getattr(args, name)) != default:
            text = json.dumps(value) if isinstance(value, dict) else value
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
    return flags
