"""What a command does with its settings before it starts any process.

Each function imports what it needs: a mistake should be reported without waiting for the model
libraries, and a scheduler does not have them.
"""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from kvplane.app.settings.model import ModelFiles, ModelSettings
from kvplane.app.settings.serving import (
    EngineProcessSettings,
    FrontEndSettings,
    RouterSettings,
    ServerSettings,
    TelemetrySettings,
)
from kvplane.common import logs
from kvplane.common.access import Access
from kvplane.common.errors import Problems, UserError

if TYPE_CHECKING:
    from kvplane.dataplane.models.weights.hub import Hub
    from kvplane.dataplane.models.weights.source import ModelSource

_USUAL_ADDRESSES = ("127.0.0.1", "localhost", "0.0.0.0", "::")


class Prepared(NamedTuple):
    """What a node's two processes need beside its settings."""

    model_folder: Path
    tokenizer_folder: Path
    revision: str
    scheduler: str
    access: Access
    spool: Path
    draft_folder: Path | None = None


def prepare(
    settings: EngineProcessSettings, *, scheduler: str, access: Access, spool: Path
) -> Prepared:
    from kvplane.app.processes.api_settings import chat_template
    from kvplane.dataplane.models.config import read_config
    from kvplane.dataplane.models.quantisation.flag import rounds
    from kvplane.dataplane.models.weights.revision import fingerprint

    longest = settings.engine.max_model_len
    try:
        if api := getattr(settings, "api", None):
            chat_template(api)
    except UserError as error:
        raise with_problems_of(settings.model, longest, error) from None
    options = settings.model.options
    if options.speculative_config and options.speculative_config.model:
        _check(settings.model, longest)  # before either download
    source = fetch(settings.model, longest)
    revision = source.revision or fingerprint(source.folder)
    asked = options.quantization
    if asked and rounds(read_config(source.folder, options.hf_overrides), asked):
        revision += f"+{asked}"
    return Prepared(
        model_folder=source.folder,
        tokenizer_folder=source.tokenizer_folder,
        revision=revision,
        scheduler=scheduler,
        access=access,
        spool=spool,
        draft_folder=_fetch_draft_model(settings.model, source),
    )


def prepare_router(settings: RouterSettings, *, access: Access, spool: Path) -> Prepared:
    """No weights are downloaded, and a folder need not have any."""
    from kvplane.dataplane.models.weights.hub import Hub
    from kvplane.dataplane.models.weights.source import find_without_weights

    model = settings.model
    hub = Hub(model.download_dir, model.hf_token)
    source = find_without_weights(model.name, model.revision, hub, _other_tokenizer(model, hub))
    return Prepared(
        model_folder=source.folder,
        tokenizer_folder=source.tokenizer_folder,
        revision=source.revision,
        scheduler=settings.scheduler,
        access=access,
        spool=spool,
    )


def with_problems_of(
    model: ModelSettings, max_model_len: int | None, mistake: UserError
) -> UserError:
    """A mistake in the flags, and with it whatever would stop the model once that is mended."""
    problems = Problems(mistake)
    with problems.noted():
        _check(model, max_model_len)
    return problems.as_one()


def _check(model: ModelSettings, max_model_len: int | None) -> None:
    """Raise whatever shows before any weights download."""
    _fetch_draft_model(model, fetch(model, max_model_len, weights=False), weights=False)


def _fetch_draft_model(
    model: ModelSettings, target: "ModelSource", *, weights: bool = True
) -> Path | None:
    from kvplane.dataplane.drafting.source import fetch_draft_model
    from kvplane.dataplane.models.weights.hub import Hub

    hub = Hub(model.download_dir, model.hf_token)
    return fetch_draft_model(model.options, hub, target.tokenizer_folder, weights=weights)


def fetch(
    model: ModelSettings, max_model_len: int | None = None, *, weights: bool = True
) -> "ModelSource":
    from kvplane.dataplane.models.weights.hub import Hub
    from kvplane.dataplane.models.weights.source import fetch_model

    hub = Hub(model.download_dir, model.hf_token)
    return fetch_model(
        model.name,
        model.revision,
        hub=hub,
        options=model.options,
        tokenizer_folder=_other_tokenizer(model, hub),
        max_model_len=max_model_len,
        weights=weights,
    )


def _other_tokenizer(model: ModelFiles, hub: "Hub") -> Path | None:
    from kvplane.dataplane.models.weights.source import find_tokenizer

    if not (model.tokenizer or model.tokenizer_revision):
        return None
    name = model.tokenizer or model.name
    revision = model.tokenizer_revision or (model.revision if name == model.name else None)
    return find_tokenizer(name, revision, hub)


def spool_folder(named: str | None, destination: str) -> Path:
    """Each destination has a default spool of its own, so leftovers go to the right database."""
    from kvplane.dataplane.audit import spool

    if destination.startswith("sqlite"):  # its path may be relative
        destination = str(Path(destination.partition(":///")[2]).absolute())
    state = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
    default = state / "kvplane/spool" / hashlib.sha256(destination.encode()).hexdigest()[:16]
    folder = Path(named).absolute() if named else default
    spool.prepare(folder)
    return folder


def node_name(settings: EngineProcessSettings, host: str, seat: str) -> str:
    """By default it differs from that of any other node on the host, and outlasts a restart."""
    if settings.spool.node_name:
        return settings.spool.node_name
    if not isinstance(settings, ServerSettings) or not (settings.port or settings.grpc_port):
        return f"{host}:{seat}"
    return _name_by_port(settings, host)


def router_name(settings: RouterSettings, host: str, seat: str) -> str:
    return (
        _name_by_port(settings, host) if settings.port or settings.grpc_port else f"{host}:{seat}"
    )


def _name_by_port(settings: FrontEndSettings, host: str) -> str:
    # Nodes that listen on different addresses can have the same port.
    address = "" if settings.host in _USUAL_ADDRESSES else f":{settings.host}"
    return f"{host}{address}:{settings.port or settings.grpc_port}"


def export_telemetry(telemetry: TelemetrySettings, log_requests: bool = False) -> None:
    """Put the settings in the environment, where this process and its children read them."""
    os.environ[logs.FORMAT] = telemetry.log_format
    os.environ[logs.LEVEL] = telemetry.log_level
    os.environ[logs.REQUESTS] = str(log_requests).lower()
    if endpoint := telemetry.otlp_traces_endpoint:
        # The SDK adds HTTP's usual path to the general variable, but not to the one for traces.
        specific = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
        os.environ.pop(specific, None)
        has_path = urlsplit(endpoint).path.strip("/")
        os.environ[specific if has_path else "OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
