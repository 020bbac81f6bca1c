"""Flags of `vllm serve` that kvplane takes only so that a command line can stay as it is."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from kvplane.common.errors import UserError

# Each tunes a part that kvplane lacks, or asks for what it does anyway.
NO_EFFECT_SWITCHES = (
    "--disable-cascade-attn",
    "--disable-custom-all-reduce",
    "--disable-fastapi-docs",
    "--disable-frontend-multiprocessing",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--enable-ssl-refresh",
    "--language-model-only",
    "--trust-remote-code",
    "--use-tqdm-on-load",
)
NO_EFFECT_VALUES = (
    ("--api-server-count", "-asc"),
    ("--attention-backend",),
    ("--compilation-config", "-cc"),
    ("--disable-access-log-for-endpoints",),
    ("--guided-decoding-backend",),
    ("--limit-mm-per-prompt",),
    ("--max-cudagraph-capture-size",),
    ("--max-log-len",),
    ("--max-parallel-loading-workers",),
    ("--max-seq-len-to-capture",),
    ("--mm-processor-cache-gb",),
    ("--optimization-level", "-O"),
    ("--performance-mode",),
    ("--prefix-caching-hash-algo",),
    ("--safetensors-load-strategy",),
    ("--seed",),
    ("--stream-interval",),
    ("--structured-outputs-config.backend",),
    ("--uvicorn-log-level",),
)
# These have no effect at the values listed, and are not supported at any other.
NO_EFFECT_AT = {
    ("--config-format",): ("auto", "hf"),
    ("--convert",): ("auto", "none"),
    ("--cpu-offload-gb",): ("0",),
    ("--data-parallel-size", "-dp"): ("1",),
    ("--distributed-executor-backend",): ("mp", "uni"),
    ("--kv-cache-dtype",): ("auto",),
    ("--logprobs-mode",): ("raw_logprobs",),
    ("--model-impl",): ("auto", "vllm"),
    ("--nnodes",): ("1",),
    ("--pipeline-parallel-size", "-pp"): ("1",),
    ("--response-role",): ("assistant",),
    ("--runner", "--task"): ("auto", "generate"),
    ("--tokenizer-mode",): ("auto", "hf"),
}


def add_vllm(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "for vLLM's command lines", "docs/migrating-from-vllm.md lists more, which have no effect."
    ).add_argument
    add("--model", default=SUPPRESS, help="another way to give MODEL")
    add("--grpc", action="store_true", help="serve gRPC on --port, and HTTP on a free port")
    add("--kv-events-config", help=SUPPRESS)
    for flag in NO_EFFECT_SWITCHES:
        add(flag, action="store_true", default=SUPPRESS, help=SUPPRESS)
    for names in (*NO_EFFECT_VALUES, *NO_EFFECT_AT):
        add(*names, choices=NO_EFFECT_AT.get(names), default=SUPPRESS, help=SUPPRESS)


def respell(word: str) -> str:
    """`-O3` and `-cc.mode=3` as argparse can find them. Their values do not matter."""
    name, equals, value = word.partition("=")
    if name[:2] == "-O" and name[2:].isdecimal():
        return f"-O={name[2:]}"
    base = name.partition(".")[0]
    ignored = any(base.replace("_", "-") in names for names in NO_EFFECT_VALUES)
    return base + equals + value if ignored else word


def settle(args: Namespace, grpc_port_given: bool) -> None:
    if "served_model_name" in args and args.model is None:
        if len(args.served_model_name) != 2:
            raise UserError("There is no MODEL. Put it before --served-model-name.")
        args.model = args.served_model_name.pop()
    if getattr(args, "grpc", False):
        if grpc_port_given:
            raise UserError("--grpc puts gRPC on --port, so it excludes --grpc-port. Keep one.")
        args.grpc_port, args.port = args.port, 0
    elif getattr(args, "kv_events_config", None):
        raise UserError(
            "--kv-events-config is not supported without --grpc: KV events go out over gRPC only, "
            "to whoever subscribes, and never over ZeroMQ. Leave it out."
        )
