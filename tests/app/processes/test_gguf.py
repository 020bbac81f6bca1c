"""A real node that is given nothing but a GGUF file."""

import json
import sqlite3
from contextlib import closing

import pytest

pytestmark = pytest.mark.system


def test_a_node_serves_from_the_file_alone_and_leaves_nothing_behind(
    processes, tmp_path, monkeypatch
):
    import torch

    from support.gguf_files import tiny_gguf

    tiny = tiny_gguf()
    (models := tmp_path / "models").mkdir()
    path = tiny.write(models / "tiny-Q4_K_M.gguf")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    node = processes.serve(path, "--load-format", "gguf", "--kernels", "reference", "-tp", 2)
    prompt = list(range(5, 300, 13))
    answer = node.complete(prompt, max_tokens=1, return_token_ids=True).json()
    assert answer["model"] == str(path)
    best = tiny.model(torch.tensor([prompt])).logits[0, -1].argmax()
    assert answer["choices"][0]["token_ids"] == [best]
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    chat = {
        "messages": [{"role": "user", "content": "Hi"}],
        "structured_outputs": {"json": schema | {"additionalProperties": False}},
    }
    [choice] = node.http.post("/v1/chat/completions", json=chat).json()["choices"]
    assert json.loads(choice["message"]["content"]) == {"a": 1}
    assert list(tmp_path.glob("kvplane-gguf-*"))
    assert node.stop() == 0
    assert not list(tmp_path.glob("kvplane-gguf-*"))
    with closing(sqlite3.connect(tmp_path / "audit.db")) as audit:
        [(revision,)] = audit.execute("SELECT DISTINCT revision FROM requests")
    assert revision.startswith("local-")
    assert list(models.iterdir()) == [path]
