"""Who sends a request, and the tenant and class that it asks for.

A credential fixes the tenant and the best class. Only a gateway may name a tenant, or set a class
by header. The engine turns what was asked into a priority, since it knows the classes.
"""

import math
import re
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace
from multidict import MultiDict

from kvplane.contract.settings import LARGEST_SETTING, LONGEST_NS
from kvplane.dataplane.frontend.auth.credentials import Rights
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT

# In each, an earlier name wins. llm-d's older names come last.
_TENANT = "x-kvplane-tenant", "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"
_PRIORITY = "x-kvplane-priority", "x-vllm-priority"
_CLASS = ("x-kvplane-class",)
_OBJECTIVE = "x-llm-d-inference-objective", "x-gateway-inference-objective"
_TTFT = "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"
_TPOT = "x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"


class Claims(msgspec.Struct, frozen=True, kw_only=True):
    """What a request's body, its headers or its tracestate say of its tenant and class."""

    tenant: str = ""
    priority: int | None = None
    service_tier: str = ""
    objective: str = ""  # this and the targets come only from llm-d's headers
    ttft_target_ns: int | None = None
    tpot_target_ns: int | None = None

    @property
    def names_a_class(self) -> bool:
        return self.priority is not None or bool(self.service_tier)

    def over(self, weaker: "Claims") -> "Claims":
        """Priority and tier go together, or a body's tier would undo a gateway's priority."""
        source = self if self.names_a_class else weaker
        return replace(
            self,
            tenant=self.tenant or weaker.tenant,
            priority=source.priority,
            service_tier=source.service_tier,
        )


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    rights: Rights
    claims: Claims  # of its credential and headers, which override the body's
    request_id: str = ""  # of the header x-request-id
    traceparent: str = ""
    tracestate: str = ""

    def with_body(self, body: Claims) -> Claims:
        """The claims that count for one request. They always name a tenant."""
        return self.claims.over(body).over(Claims(tenant=DEFAULT_TENANT))

    def may_abort(self, tenant: str) -> bool:
        return self.claims.tenant in ("", tenant)


def identify(rights: Rights, header_pairs: Iterable[tuple[str, str]]) -> Caller:
    """Read HTTP headers or gRPC metadata, whose names are in lower case.

    Raise ApiError for a malformed value that counts.
    """
    headers = MultiDict((name, value.strip()) for name, value in header_pairs)
    tracestate = ",".join(headers.getall("tracestate", ()))
    return Caller(
        rights=rights,
        claims=_in_headers(headers, tracestate) if rights.gateway else Claims(tenant=rights.tenant),
        request_id=headers.get("x-request-id", ""),
        traceparent=",".join(headers.getall("traceparent", ())),
        tracestate=tracestate,
    )


def _in_headers(headers: MultiDict[str], tracestate: str) -> Claims:
    claims = Claims(
        tenant=_one(headers, _TENANT),
        priority=_priority(_one(headers, _PRIORITY)),
        service_tier=_one(headers, _CLASS),
    )
    if not claims.names_a_class:
        claims = replace(
            claims,
            objective=_one(headers, _OBJECTIVE),
            ttft_target_ns=_target_ns(headers, _TTFT),
            tpot_target_ns=_target_ns(headers, _TPOT),
        )
    return claims.over(_in_tracestate(tracestate))


def _one(headers: MultiDict[str], names: Iterable[str]) -> str:
    for name in names:
        # A gateway that adds its header and keeps the client's must not be misread.
        values = set(headers.getall(name, ())) - {""}
        if len(values) > 1:
            raise invalid(name, f"The header {name} has {len(values)} values. Send one.")
        if values:
            return values.pop()
    return ""


def _priority(text: str) -> int | None:
    if not text:
        return None
    least = -LARGEST_SETTING - 1
    most = LARGEST_SETTING
    if re.fullmatch(r"[-+]?[0-9]{1,10}", text) and least <= int(text) <= most:
        return int(text)
    raise invalid(
        "priority", f"The priority is {text[:40]!r}. Give a whole number from {least} to {most}."
    )


def _target_ns(headers: MultiDict[str], names: tuple[str, ...]) -> int | None:
    text = _one(headers, names)
    if not text:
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
    return Claims(
        tenant=fields.get("tenant", ""),
        priority=_priority(fields.get("priority", "")),
        service_tier=fields.get("class", ""),
    )
