"""Choosing the back end: the start-up check, the fall-back, and when a failure is fatal."""

import shutil

import pytest
import torch

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.kernels.cpu import compiler
from support.tiny_model import build_tiny_llama


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_tiny_llama(tmp_path_factory.mktemp("model"), dtype="bfloat16")


@pytest.fixture
def _no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))


def test_the_c_kernels_are_the_default_on_a_cpu(folder, caplog):
    assert ModelRunner(folder, device="cpu").description.startswith("cpu, bfloat16, cpu kernels")
    assert "FALLING BACK" not in caplog.text


@pytest.mark.usefixtures("_no_compiler")
def test_without_a_compiler_the_reference_is_used_loudly(folder, caplog):
    assert "reference" in ModelRunner(folder, device="cpu").description
    assert "FALLING BACK" in caplog.text
    assert "install gcc or clang" in caplog.text


@pytest.mark.usefixtures("_no_compiler")
def test_without_a_compiler_naming_the_c_kernels_is_fatal(folder):
    with pytest.raises(UserError, match=r"missing-cc does not run.*--kernels reference"):
        ModelRunner(folder, kernels="cpu")


def test_kernels_that_compute_wrongly_are_caught(folder, tmp_path, monkeypatch, caplog):
    sources = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "sources")
    right, wrong = (
        "last_seen = last_seen_by(task, query)",
        "last_seen = max_int(0, last_seen_by(task, query) - 1)",
    )
    attention = (sources / "decode.c").read_text()
    assert right in attention
    (sources / "decode.c").write_text(attention.replace(right, wrong))
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", sources)
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-O1"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    assert "reference" in ModelRunner(folder, device="cpu").description
    assert "logits differ from the reference's" in caplog.text
    with pytest.raises(UserError, match="logits differ"):
        ModelRunner(folder, kernels="cpu")


def test_heads_too_large_for_the_c_kernels_use_the_reference(tmp_path, caplog):
    folder = build_tiny_llama(tmp_path, head_dim=528)
    assert "reference" in ModelRunner(folder, device="cpu").description
    assert "heads of size 528" in caplog.text


@pytest.mark.parametrize(("alias", "dtype"), [("half", "float16"), ("float", "float32")])
def test_dtype_aliases(folder, alias, dtype):
    assert f", {dtype}, " in ModelRunner(folder, dtype=alias).description


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"dtype": "int8"}, "--dtype int8 is not known"),
        ({"kernels": "fast"}, "--kernels fast is not known"),
        ({"device": "tpu"}, "--device tpu is not known"),
        ({"device": "cuda:x"}, "--device cuda:x is not known"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "is not there"),
        ({"block_size": 0}, "--block-size is 0"),
    ],
)
def test_bad_settings_are_named(folder, setting, message):
    with pytest.raises(SettingsError, match=message):
        ModelRunner(folder, **setting)
