"""What a test needs from outside the repository. In CI, a missing need is a failure."""

import os
import shutil
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUDA_EXTRA = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="needs the cuda extra, which has no build for this Python"
)


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def shared(name):
    """It skips in CI too, which must pass in a plain clone."""
    path = REPOSITORY.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def program(name):
    """Its path. CI puts what Debian lacks on PATH, from conda-forge."""
    beside_python = shutil.which(name, path=Path(sys.executable).parent)
    return beside_python or shutil.which(name) or missing(f"the program {name}")
