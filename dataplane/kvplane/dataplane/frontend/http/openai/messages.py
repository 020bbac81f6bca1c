"""From the messages that clients send to the one shape that chat templates read.

An agent sends back whatever it was given, also by another provider. Of an assistant's turn, the
words, the thought and the calls are kept in any spelling. The rest, such as signatures, is that
provider's own. What a user or a tool says is never dropped: it is read, or refused.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import from_json

from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.http.openai.parsing import List, Part
from kvplane.dataplane.frontend.images.attachments import Attached, Attachments, is_inline
from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.text.history import THOUGHT_VARIABLES

_Role = Literal[
    "system",
    "developer",
    "user",
    "human",
    "assistant",
    "ai",
    "model",
    "tool",
    "function",
    "ipython",
]
_ROLE_OF = {
    "developer": "system",
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "ipython": "tool",
}
# The types of content parts.
_TEXT = None, "text", "input_text", "output_text"
_THOUGHT = "thinking", "reasoning", "reasoning_content", "reasoning_text"
_CALL = "tool_use", "tool_call", "function_call"
_IMAGE = "image", "image_url", "input_image"
_MEDIA = (
    *_IMAGE,
    *("audio", "audio_url", "input_audio", "video_url", "input_video", "input_file", "document"),
)
# The keys under which providers put the text of a thought, or more parts of it.
_THOUGHT_KEYS = *_THOUGHT, "text", "content", "summary"


class Called(Part):
    name: str | None = None
    arguments: Any = None  # JSON text, or the object itself


class CustomCalled(Part):
    name: str
    input: str


class ToolCall(Part):
    id: str | int | None = None
    function: Called | None = None
    custom: CustomCalled | None = None
    # LangChain's own shape
    name: str | None = None
    args: Any = None

    def for_template(self) -> Json:
        if self.custom:
            return _call(self.id, self.custom.name, {"input": self.custom.input})
        if self.function:
            return _call(self.id, self.function.name, self.function.arguments)
        return _call(self.id, self.name, self.args)


class Message(Part):
    role: Annotated[_Role, AfterValidator(lambda role: _ROLE_OF.get(role, role))]
    content: Any = Field(None, description="A string or a list of parts. A tool's may be any JSON.")
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    function_call: Called | None = None
    tool_call_id: str | int | None = None
    refusal: str | None = None
    audio: Json | None = None
    # A thought, as vLLM, DeepSeek, Ollama, OpenRouter and LiteLLM give it.
    reasoning: Any = None
    reasoning_content: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None

    def turns(self, attachments: Attachments) -> Iterator[Json]:
        """In Anthropic's shape, a user's message holds the results of calls too."""
        named = {"role": self.role} | ({"name": self.name} if self.name else {})
        if self.role == "assistant":
            yield named | self._answer()
        elif self.role == "tool":
            yield named | _result(self.tool_call_id, self.content, attachments)
        else:
            yield from self._request(named, attachments)

    def _request(self, named: Json, attachments: Attachments) -> Iterator[Json]:
        if self.audio:
            raise invalid("messages", "A message's audio is not supported. Leave it out.")
        if "content" not in self.model_fields_set:
            raise invalid("messages", f"A {self.role} message has no content. Give it some.")
        parts = _parts(self.content)
        results = [part for part in parts if _type(part) == "tool_result"]
        for result in results:
            yield _result(result.get("tool_use_id"), result.get("content"), attachments)
        if len(results) < len(parts) or not parts:
            said = [part for part in parts if _type(part) != "tool_result"]
            yield named | {"content": _content(said, attachments)}

    def _answer(self) -> Json:
        parts = _parts(self.content)
        spoken = _text((self.audio or {}).get("transcript"))
        content = _joined(map(_text, parts)) or self.refusal or spoken or ""
        answer: Json = {"content": content}
        if calls := self._calls(parts):
            answer["tool_calls"] = calls
        if thought := self._thought(parts):
            answer |= dict.fromkeys(THOUGHT_VARIABLES, thought)
        return answer

    def _calls(self, parts: list[Any]) -> list[Json]:
        """Frameworks repeat the calls in several places, so the first that has any counts."""
        if self.tool_calls:
            return [call.for_template() for call in self.tool_calls]
        if self.function_call and self.function_call.name:
            return [_call(None, self.function_call.name, self.function_call.arguments)]
        return [
            _call(
                part.get("call_id") or part.get("id"),
                part.get("name"),
                part.get("input") or part.get("args") or part.get("arguments"),
            )
            for part in parts
            if _type(part) in _CALL
        ]

    def _thought(self, parts: list[Any]) -> str:
        places = (
            self.reasoning,
            self.reasoning_content,
            self.thinking,
            [part for part in parts if _type(part) in _THOUGHT],
            self.reasoning_details,
            self.thinking_blocks,
        )
        return next(filter(None, map(_thought_in, places)), "")


def for_template(messages: Sequence[Message], attachments: Attachments) -> list[Json]:
    """Every call gets an id, and every result the id and the name of its call."""
    turns = [turn for message in messages for turn in message.turns(attachments)]
    new_ids = (f"call{number:05}" for number in count())
    unanswered: dict[str, str] = {}  # the names of the last turn's calls, by id
    for turn in turns:
        if turn["role"] == "assistant":
            unanswered = {}
        for call in turn.get("tool_calls", ()):
            call["id"] = call["id"] or next(new_ids)
            unanswered[call["id"]] = call["function"]["name"]
        if turn["role"] == "tool":
            call_id = turn["tool_call_id"] or next(iter(unanswered), "") or next(new_ids)
            turn["tool_call_id"] = call_id
            turn.setdefault("name", unanswered.get(call_id) or "unknown")
            unanswered.pop(call_id, None)
    return turns


def _parts(content: Any) -> list[Any]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _text(part: Any) -> str | None:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"text": str(text)} if _type(part) in _TEXT:
            return text
    return None


def _content(parts: list[Any], attachments: Attachments) -> str:
    return attachments.content([_text_or_image(part, attachments) for part in parts])


def _text_or_image(part: Any, attachments: Attachments) -> str | Attached:
    text = _text(part)
    if text is not None:
        return text
    kind = _type(part)
    if kind in _IMAGE or (kind is None and isinstance(part, dict) and "image_url" in part):
        return attachments.add(_image_url(part))
    problem = "has no text" if kind in _TEXT else f"has the type {kind!r:.100}"
    raise invalid("messages", f"A message's content {problem}. Send text or images.")


def _image_url(part: Json) -> str:
    """As OpenAI, Anthropic, LangChain, MCP and transformers give it."""
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"url": str(url)} | {"image": str(url)}:
            return url
        case {"source": {"url": str(url)}}:
            return url
        case {"source": {"data": str(data)}} | {"base64": str(data)} | {"data": str(data)}:
            return data if is_inline(data) else f"data:;base64,{data}"
    why = "An image has neither a URL nor data, and kvplane stores no files"
    raise invalid("messages", f"{why}. Send it inline, as base64.")


def _joined(texts: Iterable[str | None]) -> str:
    return "\n".join(text for text in texts if text is not None)


def _thought_in(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought_in, value)))
    if isinstance(value, dict):
        return next(filter(None, (_thought_in(value.get(key)) for key in _THOUGHT_KEYS)), "")
    return value if isinstance(value, str) else ""


def _call(call_id: Any, name: Any, arguments: Any) -> Json:
    function = {"name": str(name or "unknown"), "arguments": as_object(arguments)}
    return {"id": _id(call_id), "type": "function", "function": function}


def _id(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)


def as_object(arguments: Any) -> Json:
    """Templates need an object. A call that was cut short has none, and some are encoded twice."""
    with suppress(ValueError):
        while isinstance(arguments, str):
            arguments = from_json(arguments.strip() or "{}")
    if isinstance(arguments, dict):
        return arguments
    return {"unparsed": arguments} if arguments else {}


def _result(call_id: Any, content: Any, attachments: Attachments) -> Json:
    """What a tool returns may be data instead of parts. The model then reads it as JSON."""
    parts = _parts(content)
    if any(map(_is_media, parts)) or all(map(_is_text_part, parts)):
        text = _content(parts, attachments)
    else:
        text = json.dumps(content, ensure_ascii=False)
    return {"role": "tool", "content": text, "tool_call_id": _id(call_id)}


def _is_media(part: Any) -> bool:
    """A listing of a folder has records of the type `file` too."""
    return _type(part) in _MEDIA or (_type(part) == "file" and "file" in part)


def _is_text_part(part: Any) -> bool:
    """A record that merely has a key `text` is data."""
    return _text(part) is not None and (isinstance(part, str) or "type" in part)
