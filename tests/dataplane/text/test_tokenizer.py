import random

import pytest

from kvplane.dataplane.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def ours(real_model):
    tokenizer = Tokenizer(real_model)
    tokenizer._fast.add_tokens(["two words", "é~", "茶é"])
    return tokenizer


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_byte_level_decoding_is_the_librarys(ours, skip_special_tokens):
    dice = random.Random(0)
    library = ours._fast
    assert ours._spellings, "or the library would be compared with itself"
    size = library.get_vocab_size()
    odd = [*range(300), *range(size - 3, size + 3)]  # special, single bytes, added, unknown
    texts = [[token] for token in range(size)] + [dice.choices(odd, k=6) for _ in range(5000)]
    for tokens, text in zip(texts, library.decode_batch(texts, skip_special_tokens), strict=True):
        assert ours.decode(tokens, skip_special_tokens) == text
