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
