"""How a model is told of tools, and how it writes a call of one.

Both are found by trying the chat template. A model whose template ignores tools, or writes calls
in a form that is not known here, is told of them in its first message.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvplane.common.errors import UserError
from kvplane.dataplane.text.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, then for each `head`, its arguments and `tail`, and then `closing`."""

    parser: str  # vLLM's name
    marker: str  # comes before the first call; without one, calls can only begin the output
    head: str  # with %s for the function's name
    tail: str = ""
    between: str | None = ""  # None if a turn has only one call
    opening: str = ""
    closing: str = ""

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        between = "; " if self.between is None else self.between
        return self.opening + between.join(written) + self.closing


HERMES = ToolFormat(
    parser="hermes",
    marker="<tool_call>",
    head='<tool_call>\n{"name": "%s", "arguments": ',
    tail="}\n</tool_call>",
    between="\n",
)
MISTRAL_LIST = ToolFormat(
    parser="mistral",
    marker="[TOOL_CALLS]",
    head='{"name": "%s", "arguments": ',
    tail="}",
    between=", ",
    opening="[TOOL_CALLS][",
    closing="]",
)
MISTRAL_NAMED = ToolFormat(parser="mistral", marker="[TOOL_CALLS]", head="[TOOL_CALLS]%s[ARGS]")
LLAMA = ToolFormat(
    parser="llama3_json", marker="", head='{"name": "%s", "parameters": ', tail="}", between=None
)
FORMATS = HERMES, MISTRAL_LIST, MISTRAL_NAMED, LLAMA

_MISTRAL_ID_CHARS = 9  # its templates refuse any other length
_PROBE_ID = "probe0001"


@dataclass(frozen=True)
class ToolStyle:
    format: ToolFormat
    in_template: bool  # the chat template shows tools and calls by itself

    def prepare(
        self, messages: list[Json], tools: list[Json]
    ) -> tuple[list[Json], list[Json] | None]:
        """Return the messages and tools to give to the chat template."""
        if not self.in_template:
            return self._introduce(tools, self._as_text(messages)), None
        if self.format.parser == "mistral":
            messages = [_with_short_ids(message) for message in messages]
        return messages, tools or None

    def _introduce(self, tools: list[Json], messages: list[Json]) -> list[Json]:
        if not tools or not messages:
            return messages
        listed = "\n".join(_dumps(tool["function"]) for tool in tools)
        example = self.format.write([("FUNCTION", '{"ARGUMENT": VALUE}')])
        text = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}\n\n"
        # Not in a system message of its own, which some templates refuse.
        return [messages[0] | {"content": text + messages[0]["content"]}, *messages[1:]]

    def _as_text(self, messages: list[Json]) -> list[Json]:
        """Turn calls into the assistant's words, and their results into the user's."""
        turns: list[tuple[Json, list[str]]] = []
        for message in messages:
            turn = dict(message)
            text = message["content"]
            calls = [call["function"] for call in turn.pop("tool_calls", ())]
            if calls:
                written = self.format.write([(c["name"], _dumps(c["arguments"])) for c in calls])
                text = f"{text}\n{written}".lstrip()
            if turn["role"] == "tool":
                text = f"<tool_response>\n{text}\n</tool_response>"
            if not turns or not turn["role"] == turns[-1][0]["role"] == "tool":
                turns.append((turn, []))
            turns[-1][1].append(text)
        return [
            turn | {"role": turn["role"].replace("tool", "user"), "content": "\n".join(texts)}
            for turn, texts in turns
        ]


def find_tool_style(tokenizer: Tokenizer, parser: str | None) -> ToolStyle:
    """`parser` is the operator's choice, if there is one."""
    rendered = _squeezed(_render_probe(tokenizer)).replace(f"[CALL_ID]{_PROBE_ID}", "")
    candidates = [form for form in FORMATS if parser in (None, form.parser)]
    shown = "probe_about" in rendered
    for form in candidates:
        if _squeezed(form.opening + form.head % "probe") + "{" in rendered:
            return ToolStyle(format=form, in_template=shown)
    return ToolStyle(format=candidates[0], in_template=shown and parser is not None)


def _render_probe(tokenizer: Tokenizer) -> str:
    argument = {"type": "string", "description": "Any text"}
    parameters = {"type": "object", "properties": {"x": argument}, "required": ["x"]}
    tool = {"name": "probe", "description": "probe_about", "parameters": parameters}
    function = {"name": "probe", "arguments": {"x": "y"}}
    call = {"id": _PROBE_ID, "type": "function", "function": function}
    messages: list[Json] = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done", "tool_call_id": _PROBE_ID},
    ]
    try:
        return tokenizer.render_chat(messages, tools=[{"type": "function", "function": tool}])
    except UserError:
        return ""


def _with_short_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        if len(call_id) == _MISTRAL_ID_CHARS and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_CHARS]

    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    return message


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
