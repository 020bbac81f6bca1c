"""The OpenAPI document. The routes read their own bodies, so FastAPI cannot see those."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvplane.dataplane.frontend import validation as limits
from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.openai.requests import CompletionBody
from kvplane.dataplane.frontend.http.openai.tokens import DetokenizeBody, TokenizeBody
from kvplane.dataplane.frontend.request import Json

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_SCHEMAS = "#/components/schemas/"


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: Problem


def openapi_document(app: FastAPI, model_names: Sequence[str], max_logprobs: int) -> Json:
    document = get_openapi(title="kvplane", version=version("kvplane"), routes=app.routes)
    kinds: list[type[BaseModel]] = [*_BODIES.values(), Error]
    _, defined = models_json_schema(
        [(kind, "validation") for kind in kinds],
        ref_template=_SCHEMAS + "{model}",
    )
    document["components"] = {"schemas": defined["$defs"]}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error"} | _content(Error)
            if kind := _BODIES.get(path):
                operation["requestBody"] = {"required": True} | _content(kind)
                _narrow(defined["$defs"][kind.__name__]["properties"], model_names, max_logprobs)
            if kind in (CompletionBody, ChatBody):
                operation["responses"]["200"]["content"]["text/event-stream"] = {}
    return document


def _content(kind: type[BaseModel]) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}}


def _narrow(properties: Json, model_names: Sequence[str], max_logprobs: int) -> None:
    """State the bounds that admission checks."""
    properties["model"]["anyOf"][0]["enum"] = list(model_names)
    ranges = limits.RANGES | {
        "n": (1, limits.MAX_CHOICES),
        "max_completion_tokens": limits.RANGES["max_tokens"],
        "logprobs": (0, max_logprobs),
        "top_logprobs": (0, max_logprobs),
        "prompt_logprobs": (0, max_logprobs),
    }
    for name in ranges.keys() & properties.keys():
        if (schema := properties[name]["anyOf"][0])["type"] != "boolean":
            schema["minimum"], schema["maximum"] = ranges[name]
