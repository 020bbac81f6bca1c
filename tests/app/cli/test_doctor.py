import sys
from importlib import metadata
from importlib.util import find_spec

from kvplane.app.cli import main
from kvplane.dataplane.runner import backend
from kvplane.kernels.interface import KernelError


def test_it_reports_versions_the_back_end_and_its_check(capsys):
    assert main.run(["doctor", "--device", "cpu"]) == 0
    said = capsys.readouterr().out
    for expected in metadata.version("torch"), "cpu kernels (", "int8 by ":
        assert expected in said
    for check in "self-check", "FP8 KV", "int4 and int8", "FP8 weights":
        assert f"{check:<15}passed" in said
    assert f"NVRTC          {'13.' if find_spec('cupy') else 'not installed'}" in said


def test_a_back_end_that_cannot_be_used_is_a_failure_with_a_cure(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))
    assert main.run(["doctor", "--device", "cpu"]) == 1
    said = capsys.readouterr().out
    for expected in "reference kernels", "FAILED", "install gcc or clang":
        assert expected in said


def test_a_fault_in_quantised_kernels_alone_is_a_failure(capsys, monkeypatch):
    def check(kernels, config, *_):
        if config.fp8_kv:
            raise KernelError("their logits differ")

    monkeypatch.setattr(backend, "check_cpu", check)
    assert main.run(["doctor", "--device", "cpu"]) == 1
    said = capsys.readouterr().out
    assert "FP8 KV         FAILED" in said
    assert "FP8 weights    passed" in said


def test_an_install_without_torch_is_fit_for_a_scheduler(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main.run(["doctor"]) == 0
    assert "none, which is enough for a scheduler" in capsys.readouterr().out


def test_a_device_that_is_not_there_is_named(capsys):
    assert main.run(["doctor", "--device", "cuda:99"]) == 2
    assert "cuda:99 is not there" in capsys.readouterr().err
