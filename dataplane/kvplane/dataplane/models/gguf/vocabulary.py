"""From a GGUF file's vocabulary to the tokenizer that it was taken from.

`tokenizer.ggml.pre` says how text is split before any merge, and a wrong split gives valid ids that
the model has never seen. transformers' conversion takes GPT-2's for any that it does not know, such
as SmolLM's. It also needs torch, which a node's front end does without, and the file on disk.
"""

import logging
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec
from gguf import TokenType
from msgspec import field
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from kvplane.common.errors import UserError
from kvplane.common.words import counted
from kvplane.dataplane.models.gguf.header import Header

log = logging.getLogger(__name__)

_CURE = "Name the model that it was converted from in --tokenizer."
_SPACE = "▁"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    whole_words: bool = False  # a piece that is a token is taken without any merge
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # to Unicode's NFC, unless the file says otherwise


_PRE_TOKENIZERS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": _Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "glm4": _Splitting((_LLAMA3,), whole_words=True),
        "gpt-4o": _Splitting((_GPT4O,), whole_words=True),
        "qwen2 deepseek-r1-qwen": _Splitting((_QWEN2,), composes=True),
        "tekken pixtral": _Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2": _Splitting((_GPT2,)),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}

# Files name one end token, and llama.cpp finds the others by their text.
_ENDS = {
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
}
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # There <|end|> ends only a message of the answer.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>"}  # To Gemma and Qwen, </s> is HTML.

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class Vocabulary(msgspec.Struct):
    """The keys that start with `tokenizer.ggml.`."""

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: TokenId | None = None
    eos_token_id: TokenId | None = None
    eot_token_id: TokenId | None = None
    eom_token_id: TokenId | None = None
    unknown_token_id: TokenId | None = None
    padding_token_id: TokenId | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    prepend_scheme: str = field(name="metaspace.prepend_scheme", default="always")
    nfc: bool | None = field(name="normalizer.nfc", default=None)

    def __post_init__(self) -> None:
        self.token_type = self.token_type or [TokenType.NORMAL] * len(self.tokens)
        self.scores = self.scores or [0.0] * len(self.tokens)
        if not len(self.tokens) == len(self.token_type) == len(self.scores):
            raise ValueError("its tokens, their types and their scores differ in number")

    @classmethod
    def of(cls, header: Header) -> "Vocabulary":
        return header.section("tokenizer.ggml.", cls)

    @property
    def named_ids(self) -> dict[str, int]:
        """By transformers' names for them. As in llama.cpp, an id that is too large is ignored."""
        usual = {"unk": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        given = {
            "unk": self.unknown_token_id,
            "bos": self.bos_token_id,
            "eos": self.eos_token_id,
            "pad": self.padding_token_id,
        }
        named = usual | {name: token for name, token in given.items() if token is not None}
        return {name: token for name, token in named.items() if token < len(self.tokens)}

    @property
    def end_ids(self) -> list[int]:
        controls = self.ids_of_type(TokenType.CONTROL)
        texts = _ENDS
        if _HARMONY_ENDS.issubset(self.tokens):
            texts = _ENDS - {"<|end|>"} | _HARMONY_ENDS
        ends = [
            self.named_ids.get("eos"),
            self.eot_token_id,
            self.eom_token_id,
            *(token for token, text in enumerate(self.tokens) if text in texts),
            *(token for token in controls if self.tokens[token] in _ENDS_IF_CONTROL),
        ]
        return sorted({token for token in ends if token is not None and token < len(self.tokens)})

    def ids_of_type(self, *types: TokenType) -> list[int]:
        return [token for token, kind in enumerate(self.token_type) if kind in types]


def build_tokenizer(vocabulary: Vocabulary, file_name: str) -> Tokenizer:
    if not vocabulary.tokens:
        raise UserError(f"{file_name} has no vocabulary. {_CURE}")
    if vocabulary.model not in ("llama", "gpt2"):
        raise UserError(
            f"The tokenizer {vocabulary.model} of {file_name} is not supported. {_CURE}"
        )
    if vocabulary.model == "gpt2" and vocabulary.pre not in _PRE_TOKENIZERS:
        raise UserError(
            f"The pre-tokenizer {vocabulary.pre} of {file_name} is not supported, so its text "
            f"cannot be split as the model expects. {_CURE}"
        )
    if vocabulary.model == "gpt2" and vocabulary.pre == "default":
        log.warning(
            "%s names no pre-tokenizer, so its text is split by llama.cpp's default, which may "
            "not be what the model expects. %s",
            file_name,
            _CURE,
        )
    splitting = _PRE_TOKENIZERS[vocabulary.pre] if vocabulary.model == "gpt2" else None
    try:
        tokenizer = _byte_level(vocabulary, splitting) if splitting else _sentencepiece(vocabulary)
    except Exception as error:  # tokenizers raises no narrower kind
        raise UserError(f"The vocabulary of {file_name} is not valid: {error}. {_CURE}") from None
    tokenizer.add_tokens(list(_added_tokens(vocabulary)))
    usually = splitting is None or splitting.adds_bos
    adds_bos = usually if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    tokenizer.post_processor = _framing(vocabulary, bos=adds_bos, eos=vocabulary.add_eos_token)
    return tokenizer


def _byte_level(vocabulary: Vocabulary, splitting: _Splitting) -> Tokenizer:
    # A vocabulary of single bytes needs no merges. In any other, the first one joins two bytes.
    normal = (vocabulary.tokens[token] for token in vocabulary.ids_of_type(TokenType.NORMAL))
    if not vocabulary.merges and any(len(text) == 2 for text in normal):
        raise ValueError("it has no merges")
    ids = _ids(vocabulary)
    pairs = (merge.partition(" ")[::2] for merge in vocabulary.merges)
    # llama.cpp insists on some merge, so a writer with none puts one that gives no token.
    merges = [(left, right) for left, right in pairs if left + right in ids]
    if idle := len(vocabulary.merges) - len(merges):
        log.warning("The vocabulary has %s giving no token", counted(idle, "merge"))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes if vocabulary.nfc is None else vocabulary.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    ids = _ids(vocabulary)
    unknown = vocabulary.tokens[vocabulary.named_ids["unk"]]
    merges = _merges_by_score(vocabulary, ids)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    scheme = vocabulary.prepend_scheme if vocabulary.add_space_prefix else "never"
    if scheme == "always":  # Metaspace would add none to text that starts with a space.
        spaces = [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(spaces)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    unprefix = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence([*steps, *unprefix])
    return tokenizer


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the tokens that only pad the list to the embeddings' length."""
    count = len(vocabulary.tokens)
    while count and vocabulary.token_type[count - 1] == TokenType.UNUSED:
        count -= 1
    ids: dict[str, int] = {}
    for token, text in enumerate(vocabulary.tokens[:count]):
        ids[text if text and text not in ids else f"[PAD{token}]"] = token
    return ids


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the best score."""
    normal = vocabulary.ids_of_type(TokenType.NORMAL)
    scores = vocabulary.scores
    if len({scores[token] for token in normal}) < 2:
        # The scores were lost in conversion. SentencePiece numbers tokens from the best down.
        scores = [-token for token in range(len(vocabulary.tokens))]
    ranked = [
        (-scores[token], -cut, text[:cut], text[cut:])  # A tie goes to the longer left part.
        for token in normal
        for text in [vocabulary.tokens[token]]
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _added_tokens(vocabulary: Vocabulary) -> Iterator[AddedToken]:
    """Those that are found in text before it is split. Special ones are left out of the output."""
    special = {*vocabulary.ids_of_type(TokenType.CONTROL, TokenType.UNKNOWN), *vocabulary.end_ids}
    for token in sorted(special.union(vocabulary.ids_of_type(TokenType.USER_DEFINED))):
        yield AddedToken(vocabulary.tokens[token], special=token in special, normalized=False)


def _framing(vocabulary: Vocabulary, *, bos: bool, eos: bool) -> processors.TemplateProcessing:
    named = vocabulary.named_ids
    first = ["bos"] if bos and "bos" in named else []
    last = ["eos"] if eos and "eos" in named else []
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        special_tokens=[
            {"id": name, "ids": [named[name]], "tokens": [vocabulary.tokens[named[name]]]}
            for name in (*first, *last)
        ],
    )
