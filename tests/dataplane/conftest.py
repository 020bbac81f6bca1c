import functools

import pytest


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a tiny model from FAMILIES, which tests must leave as it is."""
    from support.tiny_model import FAMILIES, build_tiny_model

    @functools.cache
    def build(name):
        return build_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES[name])

    return build


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """The same for SEEING, with a processor's files."""
    from support.seeing import build_seeing_model

    @functools.cache
    def build(name):
        return build_seeing_model(tmp_path_factory.mktemp("model"), name)

    return build
