"""`--speculative-config`. The names are vLLM's."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.quantisation.flag import QUANTISATIONS

NGRAM = "ngram"
DRAFT_MODEL = "draft_model"
LONGEST_DRAFT = 64
LONGEST_NGRAM = 64

_METHODS = {
    NGRAM: NGRAM,
    "[ngram]": NGRAM,
    "ngram_gpu": NGRAM,
    "suffix": NGRAM,
    DRAFT_MODEL: DRAFT_MODEL,
}
_OWN_KEYS = {
    NGRAM: ("prompt_lookup_min", "prompt_lookup_max"),
    DRAFT_MODEL: ("revision", "quantization", "draft_tensor_parallel_size"),
}
_USUAL_TOKENS = {NGRAM: 16, DRAFT_MODEL: 8}
_EXAMPLES = """such as '{"method": "ngram"}' or '{"model": "A_SMALL_MODEL"}'"""


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int  # a ceiling: the plan chooses each draft's length
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 12
    model: str = ""
    revision: str | None = None
    quantization: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        """Raise SettingsError unless all that is given can be honoured. A null is left out."""
        given = {key: value for key, value in given.items() if value is not None}
        method = _method(given)
        keys = ("method", "model", "num_speculative_tokens", *_OWN_KEYS[method])
        if unknown := [key for key in given if key not in keys]:
            raise SettingsError(
                f"{', '.join(unknown)}: not supported with the method {method}, "
                f"which takes {', '.join(keys)}."
            )
        tokens = _count(given, "num_speculative_tokens", _USUAL_TOKENS[method], LONGEST_DRAFT)
        return cls._ngram(given, tokens) if method == NGRAM else cls._draft_model(given, tokens)

    @classmethod
    def _ngram(cls, given: Mapping[str, Any], tokens: int) -> "SpeculativeConfig":
        if _METHODS.get(_text(given, "model") or NGRAM) != NGRAM:
            raise SettingsError(f"the method ngram needs no model. Leave out {given['model']}.")
        shortest = _count(given, "prompt_lookup_min", cls.prompt_lookup_min, LONGEST_NGRAM)
        usual = max(shortest, cls.prompt_lookup_max)
        longest = _count(given, "prompt_lookup_max", usual, LONGEST_NGRAM)
        if shortest > longest and "prompt_lookup_min" in given:
            raise SettingsError(
                f"prompt_lookup_min is {shortest}, above prompt_lookup_max of {longest}. Lower it."
            )
        return cls(
            method=NGRAM,
            num_speculative_tokens=tokens,
            prompt_lookup_min=min(shortest, longest),
            prompt_lookup_max=longest,
        )

    @classmethod
    def _draft_model(cls, given: Mapping[str, Any], tokens: int) -> "SpeculativeConfig":
        model = _text(given, "model")
        if not model:
            raise SettingsError(
                "the method draft_model needs a model. Name a small one with the same tokenizer."
            )
        if given.get("draft_tensor_parallel_size", 1) != 1:
            raise SettingsError(
                "draft_tensor_parallel_size can only be 1, since the draft model runs whole on "
                "the first worker. Leave it out."
            )
        quantization = _text(given, "quantization")
        if quantization and quantization not in QUANTISATIONS:
            raise SettingsError(
                f"the quantization {quantization} is not supported. "
                f"Choose from {', '.join(QUANTISATIONS)}."
            )
        return cls(
            method=DRAFT_MODEL,
            num_speculative_tokens=tokens,
            model=model,
            revision=_text(given, "revision"),
            quantization=quantization,
        )

    def __str__(self) -> str:
        """As the flag's value."""
        keys = ("method", "model", "num_speculative_tokens", *_OWN_KEYS[self.method])
        return json.dumps({key: it for key, it in asdict(self).items() if it and key in keys})


@contextmanager
def blaming_draft_model(name: str) -> Iterator[None]:
    """Or the user would take a message about "the model" to be about the target."""
    try:
        yield
    except UserError as error:
        raise UserError(f"The draft model {name} of --speculative-config: {error}") from None


def _method(given: Mapping[str, Any]) -> str:
    named = _text(given, "method")
    model = _text(given, "model")
    if named and named not in _METHODS:
        raise SettingsError(
            f"the method {named} is not supported, nor is any trained head such as EAGLE or MTP. "
            f"Choose ngram or draft_model, {_EXAMPLES}."
        )
    if not (named or model or given.keys() & _OWN_KEYS[NGRAM]):
        raise SettingsError(f"it names no method and no model. Give one, {_EXAMPLES}.")
    return _METHODS.get(named or model or NGRAM, DRAFT_MODEL)


def _text(given: Mapping[str, Any], key: str) -> str | None:
    value = given.get(key)
    if not isinstance(value, str | None):
        raise SettingsError(f"{key} is {json.dumps(value)}. Give a text, in double quotes.")
    return value


def _count(given: Mapping[str, Any], key: str, usual: int, most: int) -> int:
    value = given.get(key, usual)
    if type(value) is not int or not 1 <= value <= most:
        raise SettingsError(f"{key} is {json.dumps(value)}. Give a whole number from 1 to {most}.")
    return value
