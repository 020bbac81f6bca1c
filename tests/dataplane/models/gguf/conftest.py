import pytest


@pytest.fixture(scope="session")
def tiny():
    from support.gguf_files import tiny_gguf

    return tiny_gguf()
