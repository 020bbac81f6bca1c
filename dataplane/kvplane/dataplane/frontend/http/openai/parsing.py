"""From bytes to a checked body, or to one message about its first mistake."""

import difflib
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.validation import MAX_JSON_OBJECTS, MAX_JSON_VALUES

# Parameters that have no effect on the output.
HARMLESS = {
    "cache_prompt",
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "store",
    "user",
}
# Parameters that are not supported, each with the value at which it changes nothing.
NEUTRAL: dict[str, object] = {
    "bad_words": [],
    "best_of": 1,
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}
_INSTEAD = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
}
_OTHER_ROUTE = {
    "prompt": ". For messages, use /v1/chat/completions",
    "messages": ". For a plain prompt, use /v1/completions",
}
# pydantic reports a union's mistake once for each of its types, so these are said here.
_UNIONS = {
    "prompt": "should be a string or a list of token ids, or a list of either",
    "stop": "should be a string or a list of strings",
    "content": "should be a string or a list of text parts",
    "tool_choice": 'should be none, auto, required or {"type": "function", "function": {"name"}}',
    "json": "should be a JSON schema: an object, or a string that holds one",
    "guided_json": "should be a JSON schema: an object, or a string that holds one",
}

# Without this, pydantic builds an error for each bad item, and a long list stalls the node.
_Item = TypeVar("_Item")
List = Annotated[list[_Item], Field(fail_fast=True)]


class Part(BaseModel):
    model_config = ConfigDict(strict=True)


def _list_ignored(schema: dict[str, Any]) -> None:
    ignored = {name: {"description": "Has no effect."} for name in sorted(HARMLESS)}
    fixed = {name: {"enum": [value, None]} for name, value in NEUTRAL.items()}
    schema["properties"] = ignored | fixed | schema["properties"]
    schema["additionalProperties"] = False


class Body(Part):
    model_config = ConfigDict(extra="allow", json_schema_extra=_list_ignored)

    model: str | None = None

    def refuse_unsupported(self) -> None:
        """Ignoring a parameter would give the caller an answer to another question."""
        for name, value in (self.model_extra or {}).items():
            if value is None or name in HARMLESS or value == NEUTRAL.get(name):
                continue
            name = name[:100]
            if name in NEUTRAL or name in _INSTEAD:
                cure = _INSTEAD.get(name, "Leave it out.")
                raise invalid(name, f"kvplane does not support this {name}. {cure}")
            close = difflib.get_close_matches(name, type(self).model_fields, n=1, cutoff=0.8)
            cure = f"Did you mean {close[0]}?" if close else "Leave it out."
            raise invalid(name, f"kvplane has no parameter {name} on this route. {cure}")


SomeBody = TypeVar("SomeBody", bound=Body)


def parse(kind: type[SomeBody], data: bytes) -> SomeBody:
    _refuse_if_crowded(data)
    # In two steps, since each holds the interpreter lock until it is done.
    fields = _json_object(data)
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _first_mistake(error) from None
    body.refuse_unsupported()
    return body


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        fields = from_json(data.decode("utf-8-sig"))
    except ValueError as error:
        message = f"The body must be a JSON object in UTF-8, of at most 200 levels: {error}."
        raise invalid(None, message) from None
    if not isinstance(fields, dict):
        raise invalid(None, "The body must be a JSON object, with a key for each parameter.")
    return fields


def _refuse_if_crowded(data: bytes) -> None:
    """Parsing holds the interpreter lock, and millions of small values would take seconds."""
    if len(data) <= MAX_JSON_OBJECTS:
        return
    # With the escapes gone, quotes take turns to open and close a string.
    stretches = data.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"', 2 * MAX_JSON_OBJECTS + 2)
    outside = b"".join(stretches[::2])
    objects = len(stretches) // 2 + outside.count(b"{") + outside.count(b"[")
    if objects > MAX_JSON_OBJECTS or outside.count(b",") >= MAX_JSON_VALUES:
        raise ApiError(
            Failure.TOO_LARGE,
            f"A body may have {MAX_JSON_VALUES} values, of which {MAX_JSON_OBJECTS} may be "
            "strings, lists or objects. Send less at a time.",
        )


def _first_mistake(error: ValidationError) -> ApiError:
    mistake = error.errors(include_url=False, include_input=False)[0]
    path = ""
    problem = mistake["msg"].replace("Input should", "should")
    problem = problem.replace("List should", "should").replace(" after validation", "")
    if mistake["type"] in ("model_type", "dict_type"):
        problem = "should be an object"
    for part in mistake["loc"]:
        path += f"[{part}]" if isinstance(part, int) else f".{part:.100}"
        if part in _UNIONS:
            problem = _UNIONS[part]
            break
    if mistake["type"] == "missing" and part == mistake["loc"][-1]:
        problem = "is required" + _OTHER_ROUTE.get(path[1:], "")
    elif mistake["type"] in ("extra_forbidden", "none_required"):
        problem = "is not supported. Leave it out"
    return invalid(str(mistake["loc"][0]), f"{path[1:]} {problem}.")
