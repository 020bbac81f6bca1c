"""The temporary folder of a GGUF model."""

import shutil
import tempfile

from kvplane.dataplane.frontend.grpc.vllm_engine.model import tokenizer_chunks
from kvplane.dataplane.models.gguf.temporary import temporary_folder
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.text.tokenizer import Tokenizer


def test_a_start_removes_what_killed_nodes_left_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live = temporary_folder("live")
    for name in ("kvplane-gguf-killed/model", "kvplane-gguf-starting", "other/model"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "kvplane-gguf-link").symlink_to(tmp_path / "other")
    temporary_folder("next")
    assert not (tmp_path / "kvplane-gguf-killed").exists()
    kept = live, tmp_path / "kvplane-gguf-starting", tmp_path / "other/model"
    assert all(folder.is_dir() for folder in kept)


def test_a_gateway_gets_the_same_tokenizer_after_a_cleaner_has_been(tiny, tmp_path):
    folder = fetch_model(str(tiny.write(tmp_path / "model.gguf"))).folder
    tokenizer = Tokenizer(folder)
    before = tokenizer_chunks(tokenizer)
    shutil.rmtree(folder)
    assert tokenizer_chunks(tokenizer) == before
