import pytest

from kvplane.dataplane.text.tokenizer import Tokenizer
from support.linked import LinkedFleet


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
def fleet(tiny_tokenizer):
    return LinkedFleet(tiny_tokenizer)
