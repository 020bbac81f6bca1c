"""Whatever order an agent sends its turns in, each family's template shows all of them."""

import json
import random
import re

import pytest

from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.openai.parsing import validated
from kvplane.dataplane.frontend.prompts import PromptEncoder
from kvplane.dataplane.frontend.request import Chat
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.text.tokenizer import Tokenizer
from kvplane.dataplane.text.tool_formats import find_tool_style
from support.template_rules import TEMPLATES

KINDS = [
    "system",
    "user",
    "user",
    "assistant",
    "empty",
    "call",
    "calls",
    "explained",
    "unanswered",
    "stray",
]


class Model:
    def __init__(self, folder, template):
        self.tokenizer = Tokenizer(folder, template)
        self.style = find_tool_style(self.tokenizer, None)
        self.encoder = PromptEncoder(self.tokenizer, None, ApiSettings(), None)

    def prompt(self, messages, parameters=None, **fields):
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        body = validated(ChatBody, {"messages": messages, "tools": tools} | fields)
        return self.encoder.render(body.chat(body.messages, body.offered, self.style))


@pytest.fixture(scope="module")
def models(tiny_model):
    return {family: Model(tiny_model, template) for family, template in TEMPLATES.items()}


def conversation(kinds):
    """Each thing that must reach the prompt is a word of its own."""
    words = (f"word{number}." for number in range(99))
    messages = []
    for at, kind in enumerate(kinds):
        if kind in ("system", "user", "assistant"):
            messages.append({"role": kind, "content": next(words)})
        elif kind == "empty":
            messages.append({"role": "assistant", "content": None})
        elif kind == "stray":
            messages.append({"role": "tool", "tool_call_id": "cut", "content": next(words)})
        else:
            ids = [f"call_{at}_{number}" for number in range(1 + (kind == "calls"))]
            calls = [
                {"id": one, "function": {"name": "f", "arguments": json.dumps({"x": next(words)})}}
                for one in ids
            ]
            said = {"content": next(words), "reasoning": "Hm."} if kind == "explained" else {}
            messages.append({"role": "assistant", "tool_calls": calls} | said)
            for one in () if kind == "unanswered" else ids:
                messages.append({"role": "tool", "tool_call_id": one, "content": next(words)})
    return messages


def words_in(text):
    return re.findall(r"word\d+\.", text)


def test_on_gemma_a_user_may_follow_a_result(models):
    prompt = models["gemma-3"].prompt(conversation(["user", "call", "user"]))
    assert prompt.endswith("<user><tool_response>\nword2.\n</tool_response>\n\nword3.")


def test_on_llama_parallel_calls_come_back_each_with_its_result(models):
    asked, calls, first, second = conversation(["user", "calls"])
    prompt = models["llama-3"].prompt([asked, calls, second, first])
    assert words_in(prompt) == ["word0.", "word1.", "word3.", "word2.", "word4."]


@pytest.mark.parametrize("family", TEMPLATES)
def test_any_order_of_turns_is_shown_whole(models, family):
    dice = random.Random(1)
    for _ in range(150):
        kinds = [
            *dice.choices(KINDS, k=dice.randrange(6)),
            dice.choice(["user", "system", "calls"]),
        ]
        messages = conversation(kinds)
        prompt = models[family].prompt(messages, tool_choice=dice.choice(["auto", "none"]))
        assert sorted(words_in(prompt)) == sorted(words_in(json.dumps(messages))), kinds


def test_a_template_that_takes_any_order_gets_the_turns_as_they_are(tiny_model):
    model = Model(tiny_model, None)
    messages = conversation(["assistant", "user", "user", "system", "assistant", "assistant"])
    as_they_are = model.tokenizer.render_chat(messages, add_generation_prompt=True)
    assert model.prompt(messages, tools=None) == as_they_are


def test_a_result_over_grpc_needs_no_id(models):
    chat = Chat([{"role": "user", "content": "word0."}, {"role": "tool", "content": "word1."}])
    assert words_in(models["mistral-nemo"].encoder.render(chat)) == ["word0.", "word1."]


@pytest.mark.parametrize("family", ["mistral-medium", "qwen-3.5", "gpt-oss"])
def test_a_thought_reaches_each_template_under_its_own_name(models, family):
    assert models[family].prompt(conversation(["user", "explained"])).count("Hm.") == 1


@pytest.mark.parametrize(("asked", "given"), [("low", "high"), ("max", "high"), ("none", "none")])
def test_an_effort_becomes_the_nearest_that_the_template_knows(models, asked, given):
    variables = {"chat_template_kwargs": {"reasoning_effort": asked}}
    assert models["mistral-medium"].prompt(conversation(["user"]), **variables).endswith(given)


def test_a_schema_that_the_template_fails_on_is_shown_as_text(models):
    parameters = {"properties": {"size": {"type": "integer", "enum": [16, 32], "default": 16}}}
    assert "[16, 32]" in models["gpt-oss"].prompt(conversation(["user"]), parameters)


def test_a_refusal_that_no_repair_helps_is_passed_on(tiny_model):
    model = Model(tiny_model, "{{ raise_exception('Closed today') }}")
    with pytest.raises(ApiError, match="refuses these messages: Closed today"):
        model.prompt(conversation(["user"]))
