"""The settings of the servers, and of `nodes`, `generate` and `run-batch`."""

from dataclasses import field, fields, replace
from pathlib import Path

from kvplane.app.settings.api import ApiOptions
from kvplane.app.settings.audit import DatabaseSettings, retention
from kvplane.app.settings.engine import EngineSettings, SpoolLocation, SpoolSettings, queue_bounds
from kvplane.app.settings.flags import Flag, argument, flag, group, group_of, settings, switch
from kvplane.app.settings.images import image_options
from kvplane.app.settings.kinds import (
    COUNT,
    FILE,
    HOST,
    PORT,
    SECONDS,
    SECONDS_AS_NS,
    SECONDS_OR_0,
    TEMPERATURE,
    Kind,
    http_url,
    one_of,
    several,
    text,
    utf8,
    whole_number,
)
from kvplane.app.settings.model import FitSettings, ModelFiles, ModelSettings, model_name
from kvplane.app.settings.policy import policy_settings
from kvplane.app.settings.security import (
    CorsSettings,
    NodeLogin,
    NodeSecurity,
    PeerLogin,
    PortTls,
    RouterTrust,
    SchedulerLogin,
    SchedulerSecurity,
)
from kvplane.common.errors import UserError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.protocol.limits import QueueBounds

_SCHEDULER_PORT = 50050
_NODE_PORT = 50051

# vLLM's users write HOST:PORT or grpc://HOST:PORT, and mean no TLS.
_COLLECTOR = Kind(
    "URL",
    lambda text: http_url(text.removeprefix("grpc://")).geturl(),
    "a collector's address, such as http://HOST:4317",
)


def _addresses(usual_port: int) -> Kind[str]:
    expected = f"HOST:PORT, such as 127.0.0.1:{usual_port}"

    def read(text: str) -> str:
        addresses = [item.strip() for item in text.split(",")]
        for address in addresses:
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or host.startswith(("http:", "https:", "grpc:")):
                raise UserError(f"{address!r} is not {expected}")
            whole_number(1, 65535).read(port)
        return ",".join(addresses)

    return Kind("HOST:PORT,...", read, expected)


def _port(protocol: str, default: int) -> int:
    return flag(PORT, f"{protocol} port; 0 takes a free one", default=default)


def _scheduler_timeout(default: float) -> float:
    return flag(SECONDS, "wait this long for a plan, then decide in process", default=default)


@settings
class TelemetrySettings:
    log_format: str = flag(one_of("text", "json"), "json writes one object a line", default="text")
    log_level: str = flag(
        one_of("debug", "info", "warning", "error", parse=str.lower),
        "the least that is logged",
        default="info",
    )
    otlp_traces_endpoint: str | None = flag(
        _COLLECTOR,
        "send traces to this collector (default: as the OTEL_* variables say, or nowhere)",
    )


@settings
class _Listening:
    host: str = flag(
        HOST,
        "address to listen on; 0.0.0.0 is all of IPv4, and :: all of both kinds",
        default="127.0.0.1",
    )


@settings
class EngineProcessSettings:
    """What every command that starts an engine has."""

    model: ModelSettings = group(ModelSettings, "model")
    engine: EngineSettings = group(EngineSettings, "engine")
    queue: QueueBounds = queue_bounds(default_reqs=1024)
    spool: SpoolSettings = group(SpoolSettings, "audit")
    scheduler_timeout: float = _scheduler_timeout(5)


@settings
class _ServedModel(ModelSettings):
    name: str = model_name("--model")


@settings
class FrontEndSettings(_Listening):
    """What a node and a router both have."""

    port: int = _port("HTTP", 8000)
    grpc_port: int = _port("gRPC", _NODE_PORT)
    shutdown_timeout: float = flag(
        SECONDS_OR_0,
        "how long SIGTERM waits for requests in flight; 0 ends them at once",
        default=300,
    )
    enable_log_requests: bool = switch(
        "log each request's end, with its ids and times but none of its text"
    )
    api: ApiOptions = group(ApiOptions, "API")
    security: NodeSecurity = group(NodeSecurity, "TLS and authentication")
    cors: CorsSettings = group(CorsSettings, "calls from web pages (CORS)")
    telemetry: TelemetrySettings = group(TelemetrySettings, "logs and traces")


@settings
class ServerSettings(FrontEndSettings, EngineProcessSettings):
    """What `serve` and `node` both have."""

    model: ModelSettings = group(_ServedModel, "model")
    stall_timeout: float = flag(
        SECONDS, "/health and /health/live fail if work waits this long for a step", default=120
    )


@settings
class FailoverSettings:
    node_timeout: float = flag(
        Kind(
            "SECONDS", float, "a number of seconds from 0.2 to 3600", lambda it: 0.2 <= it <= 3600
        ),
        "a node that is silent for so long is lost, and its requests are resumed",
        default=3,
    )
    node_wait: float = flag(
        SECONDS_OR_0, "how long a request waits while no node can take it", default=30
    )
    max_resumes: int = flag(whole_number(0), "how many lost nodes a request may outlive", default=4)


@settings
class ServeSettings(ServerSettings, DatabaseSettings):
    policy: PolicySettings = policy_settings()
    retention: Retention = retention()
    scheduler_metrics_port: int | None = flag(
        PORT, "serve the scheduler's own /metrics on this port of 127.0.0.1"
    )
    data_parallel_size: int = flag(
        whole_number(1, 64),
        "run so many nodes behind a router, each with its own GPUs or share of the cores",
        default=1,
        aliases=("-dp",),
    )

    def of_router(self, scheduler: str) -> "RouterSettings":
        """For `--data-parallel-size`. The router learns its nodes' addresses as they start."""
        return RouterSettings(
            **{each.name: getattr(self, each.name) for each in fields(FrontEndSettings)},
            model=self.model,
            images=self.model.options.images,
            queue=self.queue,
            spool=self.spool,
            scheduler=scheduler,
            nodes="",
        )


def flags_that_fit_ignores() -> tuple[Flag, ...]:
    """Those of `serve` that do not change what fits. --help hides them."""
    taken = {flag.name for _, flag in group_of(FitSettings).flags()}
    taken |= {"--kv-blocks", "--kv-cache-memory-bytes"}  # these do, so `fit` refuses them
    served = (flag for _, flag in group_of(ServeSettings).flags())
    return tuple(replace(flag, help="") for flag in served if flag.name not in taken)


@settings
class NodeSettings(ServerSettings):
    scheduler: str = flag(
        _addresses(_SCHEDULER_PORT),
        "where `kvplane scheduler` listens; nodes spread over all addresses of these hosts",
        required=True,
    )
    scheduler_timeout: float = _scheduler_timeout(0.2)
    role: str = flag(
        one_of("both", "prefill", "decode"),
        "behind a router, a prefill node hands its requests over to others at their first token, "
        "and a decode node gets no new prompts",
        default="both",
    )
    login: SchedulerLogin = group(SchedulerLogin, "reaching the scheduler")
    peer_login: PeerLogin = group(
        PeerLogin, "reaching other nodes, for the KV of a request that moves"
    )


@settings
class _RoutedModel(ModelFiles):
    name: str = model_name("--model")


@settings
class RouterSettings(FrontEndSettings):
    model: ModelFiles = group(_RoutedModel, "model")
    nodes: str = flag(
        _addresses(_NODE_PORT),
        "the nodes' gRPC ports; a name stands for all of its addresses, as they change",
        required=True,
    )
    scheduler: str = flag(
        _addresses(_SCHEDULER_PORT), "where `kvplane scheduler` listens", required=True
    )
    scheduler_timeout: float = flag(
        SECONDS, "wait this long for a placement, then decide in process", default=0.1
    )
    images: ImageOptions = image_options()
    failover: FailoverSettings = group(FailoverSettings, "failover")
    queue: QueueBounds = group(
        QueueBounds,
        "bounds on waiting in the router, to be tokenised or for a node",
        max_num_queued_reqs=flag(COUNT, "requests that may wait", default=1024),
        queue_timeout_ns=flag(SECONDS_AS_NS, "how long one may wait", name="--queue-timeout"),
    )
    spool: SpoolLocation = group(SpoolLocation, "audit")
    login: SchedulerLogin = group(SchedulerLogin, "reaching the scheduler")
    node_login: NodeLogin = group(NodeLogin, "reaching the nodes")


def _router_url(text: str) -> str:
    url = http_url(text)
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


@settings
class NodesSettings:
    url: str = argument(
        Kind("URL", _router_url, "a URL like http://127.0.0.1:8000"), "of a router's HTTP port"
    )
    bearer: str | None = flag(
        text("KEY"), "an API key to send. KVPLANE_BEARER keeps it out of the process list"
    )
    json: bool = switch("print one JSON object for each node")
    trust: RouterTrust = group(RouterTrust, "TLS")

    def __post_init__(self) -> None:
        if self.trust != RouterTrust() and not self.url.startswith("https:"):
            raise UserError("The flags for TLS have no effect on this URL. Begin it with https://.")


@settings
class SchedulerSettings(DatabaseSettings, _Listening):
    port: int = _port("gRPC", _SCHEDULER_PORT)
    metrics_host: str = flag(
        HOST, "address for /metrics, which asks for no token", default="127.0.0.1"
    )
    metrics_port: int = _port("the /metrics", 0)
    policy: PolicySettings = policy_settings()
    retention: Retention = retention()
    security: SchedulerSecurity = group(SchedulerSecurity, "TLS and authentication")
    telemetry: TelemetrySettings = group(TelemetrySettings, "logs and traces")


@settings
class OfflineSettings(EngineProcessSettings):
    """What `generate` and `run-batch` both have."""

    db: str | None = flag(text("URL"), "keep the audit here (default: keep none)")
    policy: PolicySettings = policy_settings()


@settings
class GenerateSettings(OfflineSettings):
    prompts: tuple[str, ...] = argument(several(utf8("PROMPT")), "text to complete")
    chat: bool = switch("send each prompt as a user's message")
    max_tokens: int = flag(COUNT, "of output", default=64)
    temperature: float = flag(TEMPERATURE, "0 is greedy", default=0.0)
    top_k: int | None = flag(Kind("K", int, "a whole number"), "draw from the K likeliest tokens")
    top_p: float | None = flag(
        Kind("P", float, "a number"), "draw from the likeliest that add up to P"
    )
    seed: int | None = flag(Kind("N", int, "a whole number"), "makes the draws repeatable")
    stop: tuple[str, ...] = flag(
        several(utf8("TEXT"), nargs=None, repeats=True), "end here; may be repeated", default=()
    )
    json: bool = switch("print one JSON object for each prompt")


@settings
class RunBatchSettings(OfflineSettings):
    model: ModelSettings = group(_ServedModel, "model")
    input_file: Path = flag(
        FILE, "requests in OpenAI's batch format", required=True, aliases=("-i",)
    )
    output_file: Path = flag(
        FILE, "for the results; a run goes on from those it has", required=True, aliases=("-o",)
    )
    api: ApiOptions = group(ApiOptions, "API")
    queue: QueueBounds = field(default_factory=QueueBounds)  # no bounds: the batch paces itself


@settings
class UiSettings(DatabaseSettings, _Listening):
    port: int = _port("HTTP", 8080)
    ui_password: str | None = flag(
        text("PASSWORD"),
        "the browser must give it. KVPLANE_UI_PASSWORD keeps it out of the process list",
    )
    tls: PortTls = group(PortTls, "TLS")
