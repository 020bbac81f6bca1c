"""Tokenizers whose chat templates write tools and calls as each family's do."""

from support.tiny_model import DEFAULTS, byte_tokenizer

_CALL = "{% set f = call.function %}"
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}"
_JSON = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }}'
_EACH = "{% for call in message.tool_calls %}" + _CALL + "CALL{% endfor %}"

# For each: how it writes a turn's calls, its special tokens, and its other added tokens.
FAMILIES = {
    "qwen": (
        _EACH.replace("CALL", f"<tool_call>\n{_JSON.replace('KEY', 'arguments')}}}\n</tool_call>"),
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "llama": (_EACH.replace("CALL", _JSON.replace("KEY", "parameters") + "}"), [], []),
    "mistral-nemo": (
        "[TOOL_CALLS]["
        + _EACH.replace(
            "CALL", _NINE + _JSON.replace("KEY", "arguments") + ', "id": "{{ call.id }}"}'
        )
        + "]",
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral-small": (
        _EACH.replace(
            "CALL",
            _NINE
            + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
        ),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        [],
    ),
}


def save_tokenizer(family, folder):
    """It suits the tiny model."""
    calls, special, plain = FAMILIES[family]
    tokenizer = byte_tokenizer(DEFAULTS["vocab_size"] - len(special + plain))
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(plain)
    tokenizer.chat_template = (
        "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for message in messages %}<|{{ message.role }}|>{{ message.tool_call_id }}"
        "{% if message.tool_calls %}" + calls + "{% else %}{{ message.content }}{% endif %}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder
