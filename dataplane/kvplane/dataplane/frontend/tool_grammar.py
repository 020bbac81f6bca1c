"""Lark grammars that hold a model to its own form of tool call."""

import json
import re
from collections.abc import Mapping
from typing import Literal

from kvplane.dataplane.frontend.constraints import JSON_STYLE
from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.text.tokenizer import Tokenizer
from kvplane.dataplane.text.tool_formats import ToolFormat

_TAG = re.compile(r"(</?tool_call>|\[TOOL_CALLS\]|\[ARGS\])")


def tool_grammar(
    form: ToolFormat,
    tokenizer: Tokenizer,
    schemas: Mapping[str, Json],
    several: bool,
    otherwise: Json | Literal["text"] | None,
) -> str:
    """`schemas` has each function's arguments. `otherwise` is what may come instead of calls."""

    def lark(text: str) -> str:
        """llguidance never lets text match an added token, so those go by id."""
        added = tokenizer.added_tokens
        parts = filter(None, _TAG.split(text))
        return " ".join(
            f"<[{added[part]}]>" if part in added else json.dumps(part) for part in parts
        )

    def calls(opening: str, head: str) -> str:
        first = " | ".join(f"{lark(head % name)} a{at}" for at, name in enumerate(schemas))
        return f"{lark(opening)} ({first}) {lark(form.tail)}"

    more = f"({calls(form.between, form.head)})*" if several and form.between is not None else ""
    # Each form's marker begins either its opening or its head.
    opening = form.opening.removeprefix(form.marker)
    head = form.head if form.opening else form.head.removeprefix(form.marker)
    rules = [
        *_start(form.marker, lark(form.marker), tokenizer, otherwise),
        f"calls: {calls(opening, head)} {more} {lark(form.closing)}",
        *(f"a{at}: {_json(schema)}" for at, schema in enumerate(schemas.values())),
    ]
    return "\n".join(rules)


def _start(
    marker: str, spelled: str, tokenizer: Tokenizer, otherwise: Json | Literal["text"] | None
) -> list[str]:
    if otherwise is None:
        return [f"start: {spelled} calls"]
    if otherwise != "text":
        return [f"start: {spelled} calls | answer", f"answer: {_json(otherwise)}"]
    if not marker:
        return [r"start: calls | /\s*[^{\s](?s:.*)/"]
    text = "TEXT: /(?s:.*)/"
    if marker not in tokenizer.added_tokens:
        return ["start: TEXT | lead calls", f"lead[lazy]: TEXT {spelled}", text]
    thinking = [tokenizer.added_tokens.get(tag) for tag in ("<think>", "</think>")]
    thought = "" if None in thinking else "(<[{}]> TEXT <[{}]>)?".format(*thinking)
    return [f"start: {thought} TEXT ({spelled} calls)?", text]


def _json(schema: Json) -> str:
    options = schema.get("x-guidance")
    style = JSON_STYLE | (options if isinstance(options, dict) else {})
    return "%json " + json.dumps(schema | {"x-guidance": style})
