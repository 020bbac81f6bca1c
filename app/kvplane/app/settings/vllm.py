"""Flags of `vllm serve` that kvplane takes only so that a command line can stay as it is."""

import json
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from kvplane.app.settings.flags import Flag
from kvplane.app.settings.kinds import JSON_OBJECT, SWITCH, Kind, one_of, several, text
from kvplane.app.settings.serving import ServerSettings
from kvplane.common.errors import UserError

# Each tunes a part that kvplane lacks, or asks for what it does anyway.
NO_EFFECT_SWITCHES = (
    "--aggregate-engine-logging",
    "--disable-async-output-proc",
    "--disable-cascade-attn",
    "--disable-chunked-mm-input",
    "--disable-custom-all-reduce",
    "--disable-fastapi-docs",
    "--disable-frontend-multiprocessing",
    "--disable-hybrid-kv-cache-manager",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-mm-preprocessor-cache",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-expert-parallel",
    "--enable-flashinfer-autotune",
    "--enable-log-outputs",
    "--enable-mfu-metrics",
    "--enable-prompt-tokens-details",
    "--enable-reasoning",
    "--enable-request-id-headers",
    "--enable-server-load-tracking",
    "--enable-sleep-mode",
    "--enable-ssl-refresh",
    "--kv-cache-metrics",
    "--log-error-stack",
    "--numa-bind",
    "--skip-mm-profiling",
    "--trust-remote-code",
    "--use-tqdm-on-load",
    "--use-v2-block-manager",
)
NO_EFFECT_VALUES = (
    ("--all2all-backend",),
    ("--allowed-local-media-path",),
    ("--api-server-count", "-asc"),
    ("--attention-backend",),
    ("--attention-config", "-ac"),
    ("--code-revision",),
    ("--collect-detailed-traces",),
    ("--compilation-config", "-cc"),
    ("--disable-access-log-for-endpoints",),
    ("--guided-decoding-backend",),
    ("--kernel-config",),
    ("--linear-backend",),
    ("--mamba-backend",),
    ("--mamba-cache-dtype",),
    ("--mamba-cache-mode",),
    ("--mamba-ssm-cache-dtype",),
    ("--master-addr",),
    ("--master-port",),
    ("--max-cudagraph-capture-size",),
    ("--max-log-len",),
    ("--max-long-partial-prefills",),
    ("--max-num-partial-prefills",),
    ("--max-parallel-loading-workers",),
    ("--max-seq-len-to-capture",),
    ("--media-io-kwargs",),
    ("--mm-encoder-attn-backend",),
    ("--mm-encoder-tp-mode",),
    ("--mm-processor-cache-gb",),
    ("--mm-processor-cache-type",),
    ("--model-loader-extra-config",),
    ("--moe-backend",),
    ("--num-scheduler-steps",),
    ("--optimization-level", "-O"),
    ("--performance-mode",),
    ("--preemption-mode",),
    ("--prefix-caching-hash-algo",),
    ("--renderer-num-workers",),
    ("--safetensors-load-strategy",),
    ("--scheduler-delay-factor",),
    ("--seed",),
    ("--show-hidden-metrics-for-version",),
    ("--stream-interval",),
    ("--structured-outputs-config.backend",),
    ("--uvicorn-log-level",),
    ("--video-pruning-rate",),
)
NO_EFFECT_LISTS = ("--cuda-graph-sizes", "--cudagraph-capture-sizes", "--ignore-patterns")
# These have no effect at the values listed, and are not supported at any other.
NO_EFFECT_AT = {
    ("--config-format",): ("auto", "hf", "mistral"),
    ("--convert",): ("auto", "none"),
    ("--cpu-offload-gb",): ("0",),
    ("--data-parallel-size", "-dp"): ("1",),
    ("--decode-context-parallel-size", "-dcp"): ("1",),
    ("--distributed-executor-backend",): ("mp", "uni", "ray"),
    ("--logprobs-mode",): ("raw_logprobs",),
    ("--nnodes",): ("1",),
    ("--node-rank",): ("0",),
    ("--pipeline-parallel-size", "-pp"): ("1",),
    ("--response-role",): ("assistant",),
    ("--runner", "--task"): ("auto", "generate"),
    ("--tokenizer-mode",): ("auto", "hf", "slow", "mistral"),
}
_SHORTHANDS = {
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}

TITLE = "for vLLM's command lines (docs/migrating-from-vllm.md lists more, which have no effect)"
AUTO_TOOL_CHOICE = Flag(SWITCH, "always on", "--enable-auto-tool-choice", default=False)
FLAGS = (
    Flag(SWITCH, "serve gRPC on --port, and HTTP on a free port", "--grpc", default=False),
    AUTO_TOOL_CHOICE,
    Flag(
        one_of("auto", "string", "openai"),
        "no effect: a message's text goes to the template in the form that it reads",
        "--chat-template-content-format",
    ),
    Flag(text("JSON"), "", "--kv-events-config"),
    Flag(JSON_OBJECT, "", "--rope-scaling"),
    Flag(Kind("N", float, "a number"), "", "--rope-theta"),
    *(Flag(several(text("VALUE")), "", name) for name in NO_EFFECT_LISTS),
    *(Flag(SWITCH, "", name) for name in NO_EFFECT_SWITCHES),
    *(Flag(text("VALUE"), "", names[0], names[1:]) for names in NO_EFFECT_VALUES),
    *(Flag(one_of(*values), "", names[0], names[1:]) for names, values in NO_EFFECT_AT.items()),
)


def respell(word: str) -> str:
    """`-O3` and `-cc.mode=3` as argparse can find them. Their values do not matter."""
    name, equals, value = word.partition("=")
    if name[:2] == "-O" and name[2:].isdecimal():
        return f"-O={name[2:]}"
    base = name.partition(".")[0]
    ignored = any(base.replace("_", "-") in names for names in NO_EFFECT_VALUES)
    return base + equals + value if ignored else word


def join_dotted(words: Sequence[str], takes_json: Container[str]) -> list[str]:
    """`--flag.a.b 1 --flag.c=x` as `--flag={"a": {"b": 1}, "c": "x"}`.

    A flag that is also given whole keeps its dotted words, which are then refused.
    """
    words = [_in_full(word) for word in words]
    names = {word.partition("=")[0].replace("_", "-") for word in words}
    kept = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        base, *keys = name.split(".")
        base = base.replace("_", "-")
        if not keys or base not in takes_json or base in names:
            kept.append(word)
            continue
        given = value if equals else next(rest, "--")
        if given.startswith("--"):
            raise UserError(f"{name} has no value. Give it one.")
        _put(objects.setdefault(base, {}), keys, given)
    return [*(f"{base}={json.dumps(fields)}" for base, fields in objects.items()), *kept]


def _in_full(word: str) -> str:
    name, equals, value = word.partition("=")
    if name.partition(".")[0] == "-sc":
        name = name.replace("-sc", "--speculative-config", 1)
    return _SHORTHANDS.get(name.replace("_", "-"), name) + equals + value


def _put(fields: dict[str, Any], keys: list[str], given: str) -> None:
    for key in keys[:-1]:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    fields[keys[-1]] = given
    with suppress(ValueError, RecursionError):
        fields[keys[-1]] = json.loads(given)


def move_rope_flags(values: dict[str, Any]) -> None:
    """Model cards still show these, which are fields of config.json."""
    for name, field in (("--rope-scaling", "rope_scaling"), ("--rope-theta", "rope_theta")):
        if name in values:
            values["--hf-overrides"] = values.get("--hf-overrides", {}) | {field: values[name]}


def settle(values: dict[str, Any], not_typed: Container[str]) -> None:
    """Change the values of the given flags to what vLLM would take them to mean."""
    move_rope_flags(values)
    names = values.get("--served-model-name")
    if names and "MODEL" not in values and "--served-model-name" not in not_typed:
        if len(names) != 2:
            raise UserError("There is no MODEL. Put it before --served-model-name.")
        values["--served-model-name"] = names[:1]
        values["MODEL"] = names[1]
    if values.get("--grpc"):
        if "--grpc-port" in values:
            raise UserError("--grpc puts gRPC on --port, so it excludes --grpc-port. Keep one.")
        values["--grpc-port"] = values.get("--port", ServerSettings.port)
        values["--port"] = 0
    elif values.get("--kv-events-config"):
        raise UserError(
            "--kv-events-config is not supported without --grpc: KV events go out over gRPC only, "
            "to whoever subscribes, and never over ZeroMQ. Leave it out."
        )
