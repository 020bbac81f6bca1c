"""A GGUF file's tokenizer gives the ids of the one that it was made from."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from kvplane.app.cli.main import parse
from kvplane.app.processes.api_settings import api_settings_for
from kvplane.app.processes.preparing import fetch
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.hub import Hub
from kvplane.dataplane.models.weights.source import fetch_model, find_tokenizer
from kvplane.dataplane.text.tokenizer import Tokenizer
from support import needs
from support.gguf_files import TinyGguf, tiny_gguf

TEXTS = [
    "",
    " ",
    "The cat's   mat, and 1234567 others.\n\n\tIT'S  done ",
    "  two spaces first\r\n",
    "naïve café, 東京 and 🦙",
    "def f(x):\n        return x**2  #  3.14½",
]


def tokenizer_of(tmp_path, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = TinyGguf({"general.architecture": "any"} | metadata, {}).write(tmp_path / "v.gguf")
    return Tokenizer(find_tokenizer(str(path), None, Hub()))


def with_tokens(tiny, texts, kind):
    """They take the places of the last ids, which no merge gives."""
    count = len(texts)
    tokens, types, merges = (
        tiny.metadata[f"tokenizer.ggml.{key}"][:-count]
        for key in ("tokens", "token_type", "merges")
    )
    return tiny.changed(
        {
            "tokenizer.ggml.tokens": tokens + texts,
            "tokenizer.ggml.token_type": types + [int(kind)] * count,
            "tokenizer.ggml.merges": merges,
        }
    )


def served(tiny, tmp_path):
    return fetch_model(str(tiny.write(tmp_path / "model.gguf"))).folder


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "He|'|LL| pay| | 12345| for| iPhones|.|\n|\n|/|e|\u0301"),
        (None, "He|'|LL| pay| | |123|45| for| iPhones|.|\n\n|/|e|\u0301"),
        ("smollm", "He|'|LL| pay|  |1|2|3|4|5| for| iPhones|.|\n|\n|/|e|\u0301"),
        ("llama-bpe", "He|'LL| pay| | |123|45| for| iPhones|.\n\n|/e|\u0301"),
        ("glm4", "He|'LL| pay| | |123|45| for| iPhones|.\n\n|/e|\u0301"),
        ("gpt-4o", "He'LL| pay| | |123|45| for| i|Phones|.\n\n/|e\u0301"),
        ("qwen2", "He|'LL| pay| | |1|2|3|4|5| for| iPhones|.\n\n|/é"),
        ("tekken", "He|'LL| pay| | |1|2|3|4|5| for| i|Phones|.\n\n/|e\u0301"),
    ],
)
def test_text_is_split_as_the_pre_tokenizer_says(tiny, tmp_path, pre, pieces):
    folder = served(tiny.changed({"tokenizer.ggml.pre": pre}), tmp_path)
    loaded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "He'LL pay  12345 for iPhones.\n\n/e\u0301"
    text = loaded.normalizer.normalize_str(text) if loaded.normalizer else text
    split = loaded.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in split) == pieces


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("tekken", 1), ("qwen2", 3)])
def test_some_take_a_word_that_no_merge_gives(tiny, tmp_path, pre, count):
    changed = with_tokens(tiny, ["zzz"], TokenType.NORMAL).changed({"tokenizer.ggml.pre": pre})
    assert len(Tokenizer(served(changed, tmp_path)).encode("zzz")) == count


@pytest.mark.parametrize("merges", [None, ["H i"]])
def test_a_list_of_bytes_is_vocabulary_enough(tmp_path, caplog, merges):
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<stop>"]
    tokenizer = tokenizer_of(tmp_path, model="gpt2", tokens=tokens, merges=merges, eos_token_id=256)
    assert "names no pre-tokenizer" in caplog.text
    assert tokenizer.encode("Hi<stop>") == [tokens.index("H"), tokens.index("i"), 256]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("scores", [True, False])
def test_sentencepiece(tmp_path, prefix, scores):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((needs.REPOSITORY / "LICENSE").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(original))
    types = [TokenType.BYTE if original.is_byte(i) else TokenType.NORMAL for i in ids]
    types[:3] = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL
    ours = tokenizer_of(
        tmp_path,
        model="llama",
        tokens=list(map(original.id_to_piece, ids)),
        token_type=list(map(int, types)),
        scores=[original.get_score(i) if scores else -1000.0 for i in ids],
        add_space_prefix=prefix,
    )
    for text in [*TEXTS, (needs.REPOSITORY / "LICENSE").read_text()]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("a</s>b", False) == [*original.encode("a"), 2, *original.encode("b")]


@pytest.mark.system
def test_smollm(real_model, tmp_path):
    original = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    added = original.get_added_tokens_decoder()
    model = json.loads(original.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    ours = tokenizer_of(
        tmp_path,
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[3 if token in added else 1 for token in range(len(tokens))],
        merges=list(map(" ".join, model["merges"])),
    )
    for text in [*TEXTS, "<|im_start|>user\n", (needs.REPOSITORY / "README.md").read_text()]:
        assert ours.encode(text) == original.encode(text).ids


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"pre": "gpt-2"}, [2]),
        ({"pre": "gpt-2", "add_bos_token": True, "add_eos_token": True}, [1, 2, 0]),
        ({"pre": "llama-bpe"}, [1, 2]),
        ({"pre": "tekken", "add_bos_token": False}, [2]),
    ],
)
def test_what_is_added_around_a_prompt(tiny, tmp_path, keys, ids):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    folder = served(tiny.changed(metadata | {"tokenizer.ggml.bos_token_id": 1}), tmp_path)
    assert Tokenizer(folder).encode("<|user|>") == ids


@pytest.mark.parametrize(
    ("kind", "ends", "shown"),
    [
        (TokenType.CONTROL, {0, 3, 316, 317}, ""),
        (TokenType.USER_DEFINED, {0, 3, 316}, "</s><think>  "),
    ],
)
def test_added_tokens_and_those_that_end_a_text(tiny, tmp_path, kind, ends, shown):
    texts = ["<end_of_turn>", "</s>", "<think>", "  "]
    changed = with_tokens(tiny, texts, kind).changed({"tokenizer.ggml.eom_token_id": 3})
    folder = served(changed, tmp_path)
    tokenizer = Tokenizer(folder)
    assert read_config(folder).eos_token_ids == ends
    assert tokenizer.encode("".join(texts)) == [316, 317, 318, 319]
    assert tokenizer.decode([316, 317, 318, 319]) == shown


def test_padding_is_no_text(tiny, tmp_path):
    folder = served(with_tokens(tiny, ["[PAD318]", "[PAD319]"], TokenType.UNUSED), tmp_path)
    assert read_config(folder).vocab_size == 320
    assert Tokenizer(folder).decode([318, 319]) == ""


def test_the_templates_and_the_sampling_defaults_are_those_of_the_file(tiny, tmp_path):
    metadata = {
        "tokenizer.chat_template.tool_use": "{{ tools[0].name }}{{ eos_token }}",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    folder = served(tiny.changed(metadata), tmp_path)
    tokenizer = Tokenizer(folder)
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer.render_chat(messages) == "<|user|>Hi<|end|>"
    assert tokenizer.render_chat(messages, tools=[{"name": "f"}]) == "f<|end|>"
    defaults = api_settings_for(parse(["serve", "m"]).api, folder).defaults
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)


def test_the_family_does_not_choose_the_tokenizer(tmp_path):
    """transformers would give any Qwen2 model Qwen's normaliser."""
    tokenizer = Tokenizer(served(tiny_gguf(model_type="qwen2"), tmp_path))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "e\u0301"


def test_another_tokenizer_stands_in_for_one_that_is_not_supported(tiny, tiny_model, tmp_path):
    path = tiny.changed({"tokenizer.ggml.pre": "bloom"}).write(tmp_path / "model.gguf")
    source = fetch(parse(["serve", str(path), "--tokenizer", str(tiny_model)]).model)
    assert source.tokenizer_folder == tiny_model


def test_in_harmony_an_answer_goes_on_after_the_end_of_a_message(tiny, tmp_path):
    changed = with_tokens(tiny, ["<|return|>", "<|call|>"], TokenType.CONTROL)
    folder = served(changed.changed({"tokenizer.ggml.eos_token_id": 318}), tmp_path)
    assert Tokenizer(folder).encode("<|end|>") == [0]
    assert read_config(folder).eos_token_ids == {318, 319}
