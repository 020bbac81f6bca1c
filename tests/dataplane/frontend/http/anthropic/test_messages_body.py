"""A message's body makes the same request as the chat that says the same."""

import pytest

from kvplane.dataplane.frontend.http.anthropic.body import MessagesBody
from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from support.adapters import CHAT_TOOL, CITY, chat_call, request_of

ASK = {"role": "user", "content": "Is it cold?"}
LEAST = {"messages": [ASK], "max_tokens": 9}
TOOL = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
BEGUN = {"role": "assistant", "content": "It"}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("own", "as_chat"),
    [
        ({"top_k": 3, "stop_sequences": ["x"], "metadata": {}}, {"top_k": 3, "stop": "x"}),
        (
            {"system": [text("x-anthropic-billing-header: cch=41f2"), text("Be so.")]},
            {"messages": [{"role": "system", "content": "Be so."}, ASK]},
        ),
        ({"system": "", "messages": [ASK, BEGUN | {"content": ""}]}, {}),
        ({"messages": [ASK, BEGUN]}, {"messages": [ASK, BEGUN], "continue_final_message": True}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"reasoning_effort": "medium", "thinking_token_budget": 5},
        ),
        (
            {
                "thinking": {"type": "adaptive", "display": "omitted"},
                "output_config": {"effort": "low"},
            },
            {"reasoning_effort": "low", "include_reasoning": False},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
            {"tools": [CHAT_TOOL], "tool_choice": {"function": {"name": "weather"}}},
        ),
        ({"tools": [TOOL], "tool_choice": {"type": "none"}}, {}),
    ],
)
def test_a_field_means_what_the_chats_does(own, as_chat):
    assert request_of(MessagesBody, **LEAST | own) == request_of(ChatBody, **LEAST | as_chat)


def test_a_history_from_anthropic_keeps_what_was_said_thought_and_called():
    def use(call_id):
        return {"type": "tool_use", "id": call_id, "name": "f", "input": {"x": 1}}

    def result(call_id, **fields):
        return {"type": "tool_result", "tool_use_id": call_id} | fields

    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Snow."}}
    found = {"type": "search_result", "source": "wiki", "title": "Oslo", "content": [text("Cold")]}
    answer = [
        {"type": "redacted_thinking", "data": "EmwK"},
        {"type": "thinking", "thinking": "Look.", "signature": "EqQB"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        text("Wait.") | {"citations": None},
        *map(use, "abc"),
    ]
    results = [result("a", content=[found]), result("b", content="No.", is_error=True), result("c")]
    history = [
        {"role": "user", "content": [document, text("Is it cold?")]},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [*results, text("Well?")]},
    ]
    calls = [chat_call(call_id, "f", {"x": 1}) for call_id in "abc"]
    messages = [
        {"role": "user", "content": "Notes\nSnow.\nIs it cold?"},
        {"role": "assistant", "reasoning": "Look.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Oslo\nwiki\nCold"},
        {"role": "tool", "tool_call_id": "b", "content": "Error:\nNo."},
        {"role": "tool", "tool_call_id": "c", "content": ""},
        {"role": "user", "content": "Well?"},
    ]
    asked = request_of(MessagesBody, messages=history, max_tokens=9)
    assert asked == request_of(ChatBody, messages=messages, max_tokens=9)


@pytest.mark.parametrize(
    ("change", "status", "complaint"),
    [
        ({"model": "other"}, 404, "serves 'tiny', not 'other'"),
        ({"max_tokens": None}, 400, "max_tokens should be"),
        ({"max_tokens": 32000}, 400, "maximum context length"),
        ({"messages": []}, 400, "at least 1"),
        ({"messages": [ASK | {"content": [{"type": "image"}]}]}, 400, "neither a URL nor data"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "type 'bash_20250124'"),
        ({"tools": [{"name": "f"}]}, 400, "tools[0].input_schema is required"),
        ({"tool_choice": "auto"}, 400, "auto, any or none"),
        ({"mcp_servers": [{}]}, 400, "does not support this mcp_servers"),
    ],
)
def test_an_error_has_anthropics_shape(node, change, status, complaint):
    refusal = node.http.post("/v1/messages", json=LEAST | change)
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    assert (refusal.status_code, refusal.json()["type"]) == (status, "error")
    assert refusal.json()["error"]["type"] == kind
    assert complaint in refusal.json()["error"]["message"]
    assert refusal.json()["request_id"] == refusal.headers.get("request-id")


def test_a_route_of_anthropics_that_is_not_served_has_that_shape_too(node):
    assert node.http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
