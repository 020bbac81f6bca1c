"""The body of a chat completion: messages and tools."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec.structs import replace
from pydantic import Field

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grammars.tool_schemas import enforceable_calls
from kvplane.dataplane.frontend.http.openai import fields
from kvplane.dataplane.frontend.http.openai.messages import Message, for_template
from kvplane.dataplane.frontend.http.openai.parsing import Body, List
from kvplane.dataplane.frontend.http.openai.requests import SamplingBody
from kvplane.dataplane.frontend.http.openai.tools import (
    AllowedChoice,
    Function,
    NamedChoice,
    Tool,
    ToolChoice,
)
from kvplane.dataplane.frontend.images.attachments import Attachments
from kvplane.dataplane.frontend.request import Calls, Chat, GenerationRequest, Json, Turn
from kvplane.dataplane.frontend.turns import effort_variables
from kvplane.dataplane.frontend.validation import MAX_MESSAGES, MAX_TOOLS
from kvplane.dataplane.text.history import Effort
from kvplane.dataplane.text.tokenizer import Tokenizer
from kvplane.dataplane.text.tool_formats import ToolStyle

Messages = Annotated[List[Message], Field(max_length=MAX_MESSAGES)]


class Conversation(Body):
    """What makes a chat's prompt, but for the messages."""

    harmless = fields.HARMLESS
    unsupported = fields.UNSUPPORTED_IN_CHAT

    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    documents: List[Json] | None = None
    reasoning_effort: Effort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    @property
    def template_kwargs(self) -> Json:
        """A template that has no use for a variable passes over it."""
        variables = {"documents": self.documents, "verbosity": self.verbosity}
        given = {name: value for name, value in variables.items() if value is not None}
        return (self.chat_template_kwargs or {}) | given

    def chat(self, messages: list[Message], tools: list[Tool], style: ToolStyle) -> Chat:
        continuing = bool(self.continue_final_message)
        if continuing and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Choose one."
            raise invalid("continue_final_message", message)
        attachments = Attachments()
        shown_messages, shown_tools = style.prepare(
            for_template(messages, attachments),
            [tool.for_template() for tool in tools],
        )
        if attachments.images and (self.model_extra or {}).get("mm_processor_kwargs"):
            why = "A request cannot change how its images are processed"
            raise invalid("mm_processor_kwargs", f"{why}. Use the flag --mm-processor-kwargs.")
        variables = self.template_kwargs
        effort = effort_variables(self.reasoning_effort, variables, style.format)
        return Chat(
            messages=shown_messages,
            tools=shown_tools,
            add_generation_prompt=not continuing and self.add_generation_prompt is not False,
            continue_final_message=continuing,
            template_kwargs=effort | variables,
            attachments=attachments if attachments.images else None,
        )


@dataclass(frozen=True)
class ChatModel:
    tokenizer: Tokenizer
    style: ToolStyle


class ChatBody(SamplingBody, Conversation):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    include_reasoning: bool | None = None

    @property
    def offered(self) -> list[Tool]:
        choice = self.tool_choice
        if choice == "none" or (isinstance(choice, AllowedChoice) and not choice.names):
            return []
        return self.tools or []

    @property
    def echoed(self) -> str:
        """As in vLLM, `echo` repeats the last message only if it is the assistant's own."""
        if not self.echo or self.messages[-1].role != "assistant":
            return ""
        return str(for_template(self.messages[-1:], Attachments())[-1]["content"])

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(
            self.tool_choice, NamedChoice
        )

    @property
    def thinking_budget(self) -> int | None:
        """Some templates cannot turn thinking off, so an effort of none also ends it at once."""
        if self.thinking_token_budget not in (None, -1):
            return self.thinking_token_budget
        asks_to_think = (self.chat_template_kwargs or {}).get("enable_thinking")
        return 0 if self.reasoning_effort == "none" and not asks_to_think else None

    def chat_request(self, model: ChatModel, caller: Caller) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs. Set logprobs to true.")
        request = self.request(self.chat(self.messages, self.offered, model.style), caller)
        turn = Turn(
            calls=self._calls(model.style),
            thinking_budget=self.thinking_budget,
            show_thought=self.include_reasoning is not False,
        )
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return replace(request, logprobs=logprobs, turn=turn)

    def _calls(self, style: ToolStyle) -> Calls | None:
        functions = self._callable()
        if not functions:
            return None
        barred = len(functions) < len(self.offered)
        calls = Calls(
            format=style.format,
            schemas={function.name: function.arguments_schema() for function in functions},
            required=self._must_call,
            strict=barred or any(function.strict for function in functions),
            several=self.several_calls,
        )
        return enforceable_calls(calls)

    @property
    def _must_call(self) -> bool:
        choice = self.tool_choice
        if isinstance(choice, AllowedChoice):
            return choice.allowed_tools.mode == "required"
        return choice == "required" or isinstance(choice, NamedChoice)

    def _callable(self) -> list[Function]:
        functions = {tool.function.name: tool.function for tool in self.offered}
        if len(functions) < len(self.offered):
            raise invalid("tools", "Two tools have the same name. Rename one.")
        choice = self.tool_choice
        names = choice.names if isinstance(choice, NamedChoice | AllowedChoice) else functions
        for name in names:
            if name not in functions:
                raise invalid("tool_choice", f"There is no tool {name[:128]!r}. Add it to tools.")
        if self._must_call and not names:
            message = "tool_choice is required, but there are no tools. Add one."
            raise invalid("tool_choice", message)
        return [functions[name] for name in dict.fromkeys(names)]
