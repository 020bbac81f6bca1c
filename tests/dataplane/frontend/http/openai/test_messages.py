"""A turn means the same in whichever provider's or framework's shape it comes back."""

import pytest

from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.openai.messages import for_template
from kvplane.dataplane.frontend.http.openai.parsing import validated
from kvplane.dataplane.frontend.images.attachments import Attachments
from support.openai_client import chat

CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
READ_CALL = CALL | {"function": {"name": "f", "arguments": {"x": 1}}}
WORDS = {"type": "text", "text": "Yes."}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "f", "input": {"x": 1}}
SUMMARY = [{"type": "summary_text", "text": "Hm."}]

THOUGHTS = {
    "vllm": {"reasoning": "Hm."},
    "deepseek": {"reasoning_content": "Hm.", "prefix": False},
    "ollama": {"thinking": "Hm."},
    "anthropic": {"content": [THINKING, {"type": "redacted_thinking", "data": "eA=="}, WORDS]},
    "litellm": {"thinking_blocks": [THINKING], "reasoning_content": "Hm.", "function_call": None},
    "mistral": {"content": [{"type": "thinking", "thinking": [WORDS | {"text": "Hm."}]}, WORDS]},
    "openrouter": {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}, {"data": "e"}]},
    "langchain": {"content": [{"type": "reasoning", "reasoning": "Hm."}, "Yes."]},
    "vercel": {"content": [{"type": "reasoning", "text": "Hm."}, WORDS]},
    "bedrock": {
        "content": [{"type": "reasoning_content", "reasoning_content": {"text": "Hm."}}, WORDS]
    },
    "responses": {
        "content": [
            {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "eA=="},
            {"type": "web_search_call", "id": "ws_1"},
            {"type": "output_text", "text": "Yes.", "annotations": []},
        ]
    },
}
CALLS = {
    "openai": {"content": None, "refusal": None, "audio": None, "tool_calls": [CALL]},
    "gathered from a stream": {"tool_calls": [CALL | {"index": 0, "type": None}]},
    "gemini": {"role": "model", "tool_calls": [CALL | {"extra_content": {"google": {}}}]},
    "ollama": {"content": "", "tool_calls": [READ_CALL]},
    "anthropic": {"content": [TOOL_USE]},
    "in both places": {"content": [TOOL_USE], "tool_calls": [CALL]},
    "langchain": {"tool_calls": [{"id": "c1", "name": "f", "args": {"x": 1}}]},
}


def read(*messages):
    return for_template(validated(ChatBody, {"messages": list(messages)}).messages, Attachments())


def answer(**fields):
    [turn] = read({"role": "assistant"} | fields)
    return turn


@pytest.mark.parametrize("source", THOUGHTS)
def test_a_thought_is_kept_apart_from_the_words(source):
    turn = answer(**{"content": "Yes."} | THOUGHTS[source])
    assert (turn["content"], turn["reasoning_content"]) == ("Yes.", "Hm.")


@pytest.mark.parametrize("source", CALLS)
def test_a_call_is_read_once(source):
    assert answer(**CALLS[source]) == {
        "role": "assistant",
        "content": "",
        "tool_calls": [READ_CALL],
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"content": None, "refusal": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}], "tool_calls": []},
        {"content": None, "audio": {"id": "a1", "transcript": "No."}},
    ],
)
def test_a_refusal_or_a_transcript_is_what_the_assistant_said(fields):
    assert answer(**fields) == {"role": "assistant", "content": "No."}


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("", {}),
        (None, {}),
        ("null", {}),
        ('"{\\"x\\": 1}"', {"x": 1}),
        ('{"x', {"unparsed": '{"x'}),
    ],
)
def test_arguments_always_become_an_object(written, shown):
    [call] = answer(tool_calls=[{"function": {"name": "f", "arguments": written}}])["tool_calls"]
    assert call["function"]["arguments"] == shown


def test_a_custom_call_has_its_input_as_an_argument():
    custom = {"id": "c1", "type": "custom", "custom": {"name": "sh", "input": "ls"}}
    [call] = answer(tool_calls=[custom])["tool_calls"]
    assert call["function"] == {"name": "sh", "arguments": {"input": "ls"}}


def test_results_without_ids_go_with_the_calls_in_order():
    calls = [{"id": None, "function": {"name": name}} for name in "fg"]
    turn, *results = read({"role": "assistant", "tool_calls": calls}, *[{"role": "tool"}] * 2)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert [(one["tool_call_id"], one["name"]) for one in results] == [(ids[0], "f"), (ids[1], "g")]
    assert ids[0] != ids[1]


def test_the_older_function_call_and_its_result_become_a_tool_call():
    turn, result = read(
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "function", "name": "f", "content": "3"},
    )
    assert turn["tool_calls"][0]["function"] == READ_CALL["function"]
    assert (result["role"], result["tool_call_id"]) == ("tool", turn["tool_calls"][0]["id"])


def test_a_result_inside_a_users_message_becomes_a_turn_before_it():
    part = {"type": "tool_result", "tool_use_id": "c1", "content": [WORDS]}
    _, result, user = read(
        {"role": "assistant", "content": [TOOL_USE]}, {"role": "user", "content": [part, "Go on."]}
    )
    assert result == {"role": "tool", "content": "Yes.", "tool_call_id": "c1", "name": "f"}
    assert user == {"role": "user", "content": "Go on."}


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (None, ""),
        (0, "0"),
        ({"text": "é", "id": 2}, '{"text": "é", "id": 2}'),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]'),
    ],
)
def test_a_result_may_be_data(content, shown):
    assert read({"role": "tool", "content": content})[0]["content"] == shown


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("kind", ["video_url", "input_audio", "file"])
def test_media_are_refused_by_type_rather_than_dropped(role, kind):
    with pytest.raises(ApiError, match=f"has the type '{kind}'"):
        read({"role": role, "content": [WORDS, {"type": kind, kind: {}}]})


def test_a_node_takes_a_replayed_thought_and_openais_newer_fields(client):
    asked = {"role": "user", "content": "Well?"}
    messages = [asked, {"role": "assistant", "content": [THINKING, WORDS]}, asked]
    response = chat(client, messages, reasoning_effort="none", service_tier="flex", max_tokens=1)
    assert response.usage.completion_tokens == 1
