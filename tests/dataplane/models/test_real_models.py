"""Published models of some gigabytes. `make test-models` runs these, and needs 16 GiB of memory."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvplane.dataplane.models.weights.source import fetch_model
from support.openai_client import client_of, gathered

pytestmark = pytest.mark.large

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a linked list.")
TOKENS = 32
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city now",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def greedy_by_transformers(folder):
    """Each prompt, and what follows it."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        [text] = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
        yield prompt, text[len(prompt) :].tolist()


@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_greedy_tokens_are_those_of_transformers(processes, name):
    prompts, expected = zip(*greedy_by_transformers(fetch_model(name).folder), strict=True)
    limits = "--max-model-len", 512, "--kv-blocks", 64, "--max-num-batched-tokens", 48
    node = processes.serve(name, "--dtype", "float32", "--model-impl", "kvplane", *limits)
    choices = node.complete(prompts, max_tokens=TOKENS, return_token_ids=True).json()["choices"]
    assert tuple(choice["token_ids"] for choice in choices) == expected
    assert "FALLING BACK" not in node.log


def test_smollm3_reasons_and_calls_a_tool(processes):
    parsers = "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"
    node = processes.serve(SMOLLM3, "--max-model-len", 2048, "--enable-auto-tool-choice", *parsers)
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    def reply(**body):
        tools = [{"type": "function", "function": WEATHER}]
        chunks = client_of(node).chat.completions.create(
            model=SMOLLM3,
            messages=messages,
            tools=tools,
            temperature=0,
            max_tokens=800,
            stream=True,
            **body,
        )
        return gathered(chunks).choices[0]

    asking = reply()
    [call] = asking.message.tool_calls
    assert asking.finish_reason == "tool_calls"
    assert "Oslo" in asking.message.reasoning
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )

    messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'})
    assert "17" in reply(reasoning_effort="none").message.content
