"""A response's body makes the same request as the chat that says the same."""

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.responses.body import ResponsesBody
from support.adapters import CHAT_TOOL, CITY, chat_call, request_of

ASK = {"role": "user", "content": "Is it cold?"}
TOOL = {"type": "function", "name": "weather", "parameters": CITY}
CHOSEN = {"type": "function", "name": "weather"}
CHAT_CHOSEN = {"type": "function", "function": {"name": "weather"}}
EXTENSIONS = {"top_k": 3, "seed": 1, "stop": "x", "priority": 2, "cache_salt": "s", "stream": True}


@pytest.mark.parametrize(
    ("own", "as_chat"),
    [
        ({"input": ASK["content"]}, {}),
        (EXTENSIONS, EXTENSIONS),
        ({"instructions": "Be so."}, {"messages": [{"role": "system", "content": "Be so."}, ASK]}),
        ({"max_output_tokens": 7, "store": True}, {"max_tokens": 7}),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, {"reasoning_effort": "none"}),
        ({"truncation": "auto"}, {"truncate_prompt_tokens": -1}),
        ({"include": ["reasoning.encrypted_content"], "top_logprobs": 2}, {}),
        (
            {"text": {"format": {"type": "json_schema", "name": "c", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
        (
            {"tools": [TOOL], "tool_choice": CHOSEN},
            {"tools": [CHAT_TOOL], "tool_choice": CHAT_CHOSEN},
        ),
        (
            {
                "tools": [TOOL],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [CHOSEN]},
                "parallel_tool_calls": False,
            },
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"input": [ASK, {"type": "additional_tools", "role": "developer", "tools": [TOOL]}]},
            {"tools": [CHAT_TOOL]},
        ),
        (
            {"input": [ASK, {"role": "assistant", "content": "It", "status": "incomplete"}]},
            {
                "messages": [ASK, {"role": "assistant", "content": "It"}],
                "continue_final_message": True,
            },
        ),
    ],
)
def test_a_field_means_what_the_chats_does(own, as_chat):
    asked = request_of(ResponsesBody, **{"input": [ASK]} | own)
    assert asked == request_of(ChatBody, **{"messages": [ASK]} | as_chat)


def test_a_history_from_another_provider_keeps_what_was_said_thought_and_called():
    def text(kind, words):
        return [{"type": kind, "text": words}]

    history = [
        {"type": "compaction", "encrypted_content": "gAAA"},
        {"type": "message", "role": "user", "content": text("input_text", ASK["content"])},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"},
        {"type": "reasoning", "id": "rs_2", "summary": text("summary_text", "Look.")},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {}},
        {"role": "assistant", "phase": "commentary", "content": text("output_text", "Wait.")},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "SELECT 1"},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        {"type": "function_call_output", "call_id": "a", "output": text("input_text", "3")},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "1"},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "x"}]},
        {"type": "mcp_call", "id": "d", "name": "g", "arguments": "{}", "output": "ok"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "content": None, "tool_calls": [chat_call("e", "h", "{}")]},
        {"role": "tool", "tool_call_id": "e", "content": "done"},
    ]
    calls = [
        chat_call("a", "n__f", {}),
        chat_call("b", "sql", {"input": "SELECT 1"}),
        chat_call("c", "shell", {"commands": ["ls"]}),
    ]
    messages = [
        ASK,
        {"role": "assistant", "reasoning": "Look.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
        {"role": "tool", "tool_call_id": "b", "content": "1"},
        {"role": "tool", "tool_call_id": "c", "content": '[{"stdout": "x"}]'},
        {"role": "assistant", "tool_calls": [chat_call("d", "g", {})]},
        {"role": "tool", "tool_call_id": "d", "content": "ok"},
        {"role": "assistant", "content": "No."},
        *history[-2:],
    ]
    assert request_of(ResponsesBody, input=history) == request_of(ChatBody, messages=messages)
    assert ResponsesBody(input=history).ignored == ["input.compaction", "input.web_search_call"]


def test_a_role_on_a_call_a_thought_or_a_result_loses_none_of_them():
    items = [
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, "assistant"),
        ({"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}, "assistant"),
        ({"type": "function_call_output", "call_id": "a", "output": "3"}, "tool"),
    ]
    with_roles = request_of(ResponsesBody, input=[item | {"role": role} for item, role in items])
    assert with_roles == request_of(ResponsesBody, input=[item for item, _ in items])


def test_each_field_of_openais_client_is_honoured_harmless_or_refused():
    known = {*ResponsesBody.model_fields, *ResponsesBody.harmless, *ResponsesBody.unsupported}
    assert ResponseCreateParamsStreaming.__annotations__.keys() - known == {"context_management"}


@pytest.mark.parametrize(
    ("change", "param", "complaint"),
    [
        ({"previous_response_id": "r"}, "previous_response_id", "whole conversation in input"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stream it"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input", "input[0] refers to a"),
        ({"input": [ASK, {"content": "Hi"}]}, "input", "input[1] has no role"),
        ({"input": [ASK | {"content": [{"type": "input_image"}]}]}, "input", "stores no files"),
        ({"input": [ASK, {"type": "input_image"}]}, "input", "input[1] is a part of a message"),
        ({"input": [ASK, {"type": "input_text", "text": "a"}]}, "input", "a part of a message"),
        ({"input": []}, "input", "no messages"),
        ({"input": None}, "input", "input should be a string or a list"),
        ({"input": "a" * 32001}, "input", "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens is 0"),
        ({"max_output_tokens": 32000}, "input", "lower max_output_tokens to"),
        ({"tools": [CHAT_TOOL]}, "tools", "tools[0] has a chat's shape"),
        ({"tools": [{"type": "web_search"}]}, "tools", "tools[0] has the type 'web_search'"),
        ({"tools": [TOOL, TOOL]}, "tools", "same name"),
        ({"tool_choice": CHOSEN}, "tool_choice", "no tool 'weather'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "schema is required"),
        ({"tools": [TOOL], "include": ["message.output_text.logprobs"]}, "include", "tools"),
        ({"n": 2}, "n", "should be 1"),
    ],
)
def test_what_cannot_be_done_is_refused_by_its_own_name(node, change, param, complaint):
    refusal = node.http.post("/v1/responses", json={"input": "Hi"} | change)
    assert refusal.status_code == 400
    assert refusal.json()["error"]["param"] == param
    assert complaint in refusal.json()["error"]["message"]
