"""The body of a chat completion: messages and tools."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field
from pydantic_core import from_json

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grammars import tool_grammar
from kvplane.dataplane.frontend.http.openai.parsing import Body, List, Part
from kvplane.dataplane.frontend.http.openai.requests import SamplingBody
from kvplane.dataplane.frontend.request import Chat, Constraint, GenerationRequest, Json
from kvplane.dataplane.frontend.validation import MAX_MESSAGES, MAX_TOOLS
from kvplane.dataplane.text.tokenizer import Tokenizer
from kvplane.dataplane.text.tool_formats import ToolStyle
from kvplane.dataplane.text.tool_parser import ToolParser

_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class TextPart(Part):
    type: Literal["text"]
    text: str


class Called(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: Called

    def for_template(self) -> Json:
        """Templates take the arguments as an object. What a model wrote may not be one."""
        arguments: Any = self.function.arguments or "{}"
        with suppress(ValueError):
            arguments = from_json(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] | None = None
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None

    def for_template(self) -> Json:
        content = self.content
        if content is None and self.role != "assistant":
            raise invalid("messages", f"A {self.role} message has no content. Give it some.")
        if not isinstance(content, str):
            content = "\n".join(part.text for part in content or ())
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content,
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return {key: value for key, value in message.items() if value is not None}


class Function(Part):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def arguments_schema(self) -> Json:
        schema: Json = {"type": "object"} | (self.parameters or {"properties": {}})
        # Left open, small models go on inventing arguments.
        if "properties" in schema and schema.keys() <= _PLAIN_OBJECT:
            schema["additionalProperties"] = False
        # Without `strict`, a keyword that cannot be enforced is no reason to refuse the tool.
        return schema | {"x-guidance": {"lenient": not self.strict}}


class Tool(Part):
    type: Literal["function"]
    function: Function

    def for_template(self) -> Json:
        function = self.function
        parameters = function.parameters or {"type": "object", "properties": {}}
        shown = {"name": function.name, "description": function.description or ""}
        return {"type": self.type, "function": shown | {"parameters": parameters}}


class Named(Part):
    name: str


class NamedChoice(Part):
    type: Literal["function"]
    function: Named


Messages = Annotated[List[Message], Field(max_length=MAX_MESSAGES)]


class Conversation(Body):
    """What makes a chat's prompt, but for the messages."""

    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    def chat(self, messages: list[Message], tools: list[Tool], style: ToolStyle) -> Chat:
        continuing = bool(self.continue_final_message)
        if continuing and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Choose one."
            raise invalid("continue_final_message", message)
        shown_messages, shown_tools = style.prepare(
            [message.for_template() for message in messages],
            [tool.for_template() for tool in tools],
        )
        return Chat(
            messages=shown_messages,
            tools=shown_tools,
            add_generation_prompt=not continuing and self.add_generation_prompt is not False,
            continue_final_message=continuing,
            template_kwargs=self.chat_template_kwargs or {},
        )


@dataclass(frozen=True)
class ChatModel:
    tokenizer: Tokenizer
    style: ToolStyle


class ChatBody(SamplingBody, Conversation):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None

    @property
    def offered(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def echoed(self) -> str:
        """As in vLLM, `echo` repeats the last message only if it is the assistant's own."""
        if not self.echo or self.messages[-1].role != "assistant":
            return ""
        return str(self.messages[-1].for_template()["content"])

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(
            self.tool_choice, NamedChoice
        )

    def tool_parser(self, style: ToolStyle) -> ToolParser | None:
        names = {tool.function.name for tool in self.offered}
        return ToolParser(style.format, names) if names else None

    def chat_request(self, model: ChatModel, caller: Caller) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs. Set logprobs to true.")
        request = self.request(self.chat(self.messages, self.offered, model.style), caller)
        marker = model.tokenizer.added_tokens.get(model.style.format.marker)
        marker_is_special = bool(self.offered) and marker in model.tokenizer.special_ids
        return replace(
            request,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            constraint=self._with_calls(request.constraint, model),
            skip_special_tokens=request.skip_special_tokens and not marker_is_special,
        )

    def _with_calls(self, answer: Constraint | None, model: ChatModel) -> Constraint | None:
        """Calls need a grammar if one is required, a tool is strict or the answer has one."""
        functions = self._callable()
        forced = self.tool_choice not in (None, "none", "auto")
        if not functions or not (forced or answer or any(f.strict for f in functions)):
            return answer
        grammar = tool_grammar(
            model.style.format,
            model.tokenizer,
            schemas={function.name: function.arguments_schema() for function in functions},
            several=self.several_calls,
            otherwise=None if forced else _schema_of(answer),
        )
        return Constraint("grammar", grammar, param="tools")

    def _callable(self) -> list[Function]:
        functions = [tool.function for tool in self.offered]
        if len({function.name for function in functions}) < len(functions):
            raise invalid("tools", "Two tools have the same name. Rename one.")
        if isinstance(self.tool_choice, NamedChoice):
            name = self.tool_choice.function.name
            functions = [function for function in functions if function.name == name]
            if not functions:
                raise invalid("tool_choice", f"There is no tool {name[:128]!r}. Add it to tools.")
        if self.tool_choice == "required" and not functions:
            raise invalid(
                "tool_choice", "tool_choice is required, but there are no tools. Add one."
            )
        return functions


def _schema_of(answer: Constraint | None) -> Json | Literal["text"]:
    if answer is None:
        return "text"
    if answer.kind == "json_object":
        return {"type": "object"}
    with suppress(ValueError):
        schema = from_json(answer.text) if answer.kind == "json_schema" else None
        if isinstance(schema, dict):
            return schema
    message = f"With tools, {answer.param} can only be a JSON schema. Or set tool_choice to none."
    raise invalid(answer.param, message)
