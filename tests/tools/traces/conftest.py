import pytest

from kvplane.tools.traces.source import Hints
from kvplane.tools.traces.trace_file import WHOLE, read_trace


@pytest.fixture
def read(tmp_path):
    def read(content, part=WHOLE, most=None, **hints):
        path = tmp_path / "trace.txt"  # the name says nothing of the format
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, Hints(**hints), part, most)

    return read
