"""Which files make a tokenizer, and loading them. transformers reads them, and runs none."""

from pathlib import Path
from typing import Any

from kvplane.common.errors import UserError
from kvplane.dataplane.models.json_files import read_json

_TEKKEN = "tekken.json"
_SENTENCEPIECE = "tokenizer.model"
_LEGACY_TEMPLATE = "chat_template.json"
# Any one of these holds a vocabulary, and the first that is there counts.
VOCABULARIES = ("tokenizer.json", _TEKKEN, _SENTENCEPIECE, "vocab.json")

TOKENIZER_FILES = [
    *VOCABULARIES,
    "merges.txt",
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _LEGACY_TEMPLATE,
    "additional_chat_templates/*.jinja",
]

_CONFIGS = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)

FROM_GGUF = "converted_from_gguf"
"""A key of tokenizer_config.json. Such a tokenizer is whole, and no family's class may alter it."""

_CURE = "or name a model with the same tokenizer in --tokenizer"
# transformers takes these from tokenizer_config.json, which Mistral's own format lacks.
_TEKKEN_ENDS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def vocabulary_file(folder: Path) -> Path:
    """Without one, transformers makes some families an empty tokenizer, and says nothing."""
    for name in VOCABULARIES:
        if (folder / name).is_file():
            return folder / name
    raise UserError(
        f"{folder} has no tokenizer: none of {', '.join(VOCABULARIES)}. "
        f"Add the model's tokenizer files, {_CURE}."
    )


def read_configs(folder: Path) -> dict[str, bytes]:
    """The JSON that a gateway needs beside a vocabulary, by file name."""
    paths = (folder / name for name in _CONFIGS)
    return {path.name: path.read_bytes() if path.is_file() else b"{}" for path in paths}


def load_tokenizer(folder: Path) -> Any:
    """A tokenizer of transformers that has a `backend_tokenizer`."""
    # Here, so that a node has started its engine before it spends seconds on this import.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = vocabulary_file(folder)
    ends = _TEKKEN_ENDS if path.name == _TEKKEN else {}
    settings = folder / "tokenizer_config.json"
    try:
        if settings.is_file() and read_json(settings).get(FROM_GGUF):
            loaded = PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            loaded = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False, **ends
            )
        fast = loaded.backend_tokenizer
        if fast.get_vocab_size() <= len(fast.get_added_tokens_decoder()):
            raise ValueError("it has no tokens but the added ones")
    except Exception as error:  # the libraries raise many kinds, bare Exception among them
        raise UserError(
            f"Cannot load a tokenizer from {path}: {_cause(path, error)}. "
            f"Supply a whole tokenizer.json, {_CURE}."
        ) from None
    templates = loaded.chat_template or {}
    if isinstance(templates, dict) and "default" not in templates:
        default = _overlooked_template(folder)
        if default:
            loaded.chat_template = templates | {"default": default}
    return loaded


def _cause(path: Path, error: Exception) -> str:
    text = " ".join(str(error).split())[:300].rstrip(".")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            return "it is only a pointer, until git lfs pull is run"
    if path.name == _SENTENCEPIECE and "tiktoken" in text:  # which is transformers' second guess
        return "it is not a SentencePiece model"
    if path.name == _TEKKEN and isinstance(error, ImportError):
        return "it does not list its special tokens, which then takes the package mistral-common"
    return f"it lacks {text}" if isinstance(error, KeyError) else text or type(error).__name__


def _overlooked_template(folder: Path) -> str | None:
    """transformers leaves the second file to processors, and drops the first for any .jinja."""
    for path in filter(Path.is_file, (folder / "tokenizer_config.json", folder / _LEGACY_TEMPLATE)):
        template = read_json(path).get("chat_template")
        if template and isinstance(template, str):
            return template
    return None
