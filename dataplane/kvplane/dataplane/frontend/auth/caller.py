"""Who sends a request, and the tenant and class that count for it.

A credential settles the tenant and the best class. Only a trusted caller may name a tenant, or
set a class by header: a gateway, or anyone at all while no authentication is configured.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import grpc
import msgspec
from msgspec.structs import replace
from starlette.requests import Request

from kvplane.contract.settings import LARGEST_SETTING, LONGEST_NS
from kvplane.dataplane.frontend.auth.credentials import Credentials, Rights
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT

# In each, an earlier name wins. llm-d's older names come last.
_TENANT = "x-kvplane-tenant", "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"
_PRIORITY = "x-kvplane-priority", "x-vllm-priority"
_CLASS = ("x-kvplane-class",)
_OBJECTIVE = "x-llm-d-inference-objective", "x-gateway-inference-objective"
_TTFT = "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"
_TPOT = "x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"


class Claims(msgspec.Struct, frozen=True):
    """What a request's body, its headers or its tracestate say of its tenant and class."""

    tenant: str = ""
    priority: int | None = None
    service_tier: str = ""

    @property
    def names_a_class(self) -> bool:
        return self.priority is not None or bool(self.service_tier)

    def over(self, other: "Claims") -> "Claims":
        """Priority and tier go together, or a body's tier would undo a gateway's priority."""
        return replace(self if self.names_a_class else other, tenant=self.tenant or other.tenant)


@dataclass(frozen=True)
class Standing:
    """The tenant and class that count. Each field goes to `Submission` under its name."""

    tenant: str
    priority: int
    service_tier: str
    cache_scope: str
    objective: str = ""
    ttft_target_ns: int | None = None
    tpot_target_ns: int | None = None
    best_class: str = ""


class Caller(msgspec.Struct, frozen=True):
    trusted: bool = True
    said: Claims = Claims()  # outside the body, which it overrides
    objective: str = ""
    ttft_target_ns: int | None = None
    tpot_target_ns: int | None = None
    best_class: str = ""
    shares_cache: bool = False
    traceparent: str = ""
    tracestate: str = ""

    @property
    def tenant(self) -> str:
        """Empty if the body may name it."""
        return self.said.tenant

    @property
    def sees_every_tenant(self) -> bool:
        """Whether it may be shown what other tenants sent, such as their cached tokens."""
        return self.trusted

    def settle(self, claims: Claims, cache_salt: str = "") -> Standing:
        claims = self.said.over(claims)
        tenant = claims.tenant or DEFAULT_TENANT
        return Standing(
            tenant=tenant,
            priority=claims.priority or 0,
            service_tier=claims.service_tier,
            # Quoted, so that no two pairs spell the same scope.
            cache_scope=ascii(("" if self.shares_cache else tenant, cache_salt)),
            objective=self.objective,
            ttft_target_ns=self.ttft_target_ns,
            tpot_target_ns=self.tpot_target_ns,
            best_class=self.best_class,
        )

    def may_abort(self, tenant: str) -> bool:
        return self.tenant in ("", tenant)


@dataclass(frozen=True)
class Callers:
    """Each method raises ApiError for a caller that may not be served."""

    gate: Credentials = field(default_factory=Credentials)
    share_prefix_cache: bool = False

    def of_http(self, request: Request) -> Caller:
        return self._caller(self.gate.admit_http(request.scope), _Headers(request.scope["headers"]))

    def of_grpc(self, context: grpc.aio.ServicerContext[Any, Any]) -> Caller:
        headers = _Headers(context.invocation_metadata() or ())
        return self._caller(self.gate.admit_grpc(context), headers)

    def _caller(self, rights: Rights, headers: "_Headers") -> Caller:
        caller = Caller(
            trusted=rights.gateway,
            said=Claims(rights.tenant),
            best_class=rights.best_class,
            shares_cache=self.share_prefix_cache,
            traceparent=",".join(headers.all("traceparent")),
            tracestate=",".join(headers.all("tracestate")),
        )
        return _believing(headers, caller) if rights.gateway else caller


def _believing(headers: "_Headers", caller: Caller) -> Caller:
    said = Claims(headers.one(_TENANT), _priority(headers.one(_PRIORITY)), headers.one(_CLASS))
    caller = replace(caller, said=said.over(_in_tracestate(caller.tracestate)))
    if said.names_a_class:
        return caller
    return replace(
        caller,
        objective=headers.one(_OBJECTIVE),
        ttft_target_ns=_target_ns(headers, _TTFT),
        tpot_target_ns=_target_ns(headers, _TPOT),
    )


class _Headers:
    """HTTP headers or gRPC metadata. Both give their names in lower case."""

    def __init__(self, pairs: Iterable[Iterable[str | bytes]]) -> None:
        self._values: defaultdict[str, list[str]] = defaultdict(list)
        for name, value in pairs:
            self._values[_text(name)].append(_text(value).strip())

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def one(self, names: Iterable[str]) -> str:
        for name in filter(self._values.__contains__, names):
            # A gateway that adds its header and keeps the client's must not be misread.
            if len(values := set(self._values[name]) - {""}) > 1:
                raise invalid(name, f"The header {name} has {len(values)} values. Send one.")
            if values:
                return values.pop()
        return ""


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _priority(text: str) -> int | None:
    if not text:
        return None
    least, most = -LARGEST_SETTING - 1, LARGEST_SETTING
    if re.fullmatch(r"[-+]?[0-9]{1,10}", text) and least <= int(text) <= most:
        return int(text)
    raise invalid(
        "priority", f"The priority is {text[:40]!r}. Give a whole number from {least} to {most}."
    )


def _target_ns(headers: _Headers, names: tuple[str, ...]) -> int | None:
    if not (text := headers.one(names)):
        return None
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?", text):
        raise invalid(names[0], f"{names[0]} is {text[:40]!r}. Give a number of milliseconds.")
    return math.ceil(min(float(text) * 1e6, LONGEST_NS)) or None  # 0 sets no target


def _in_tracestate(tracestate: str) -> Claims:
    """Read `kvplane=priority:0;tenant:acme`. Of two entries, the first is the newer."""
    if "kvplane" not in tracestate:
        return Claims()
    members = (member.strip().partition("=") for member in tracestate.split(","))
    entry = next((value for vendor, _, value in members if vendor == "kvplane"), "")
    fields = {}
    for item in filter(str.strip, entry.split(";")):
        name, colon, value = (part.strip() for part in item.partition(":"))
        if not colon or name in fields or name not in ("tenant", "priority", "class"):
            raise invalid(
                "tracestate",
                f"The kvplane entry of tracestate has {item[:40]!r}. Give tenant, priority or "
                "class, each once, as in kvplane=priority:0;tenant:acme.",
            )
        fields[name] = unquote(value, errors="backslashreplace")
    priority = _priority(fields.get("priority", ""))
    return Claims(fields.get("tenant", ""), priority, fields.get("class", ""))
