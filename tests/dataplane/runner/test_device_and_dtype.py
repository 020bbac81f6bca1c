"""What `--device` and `--dtype` come to, and what the user is told."""

import json
import re

import pytest
import torch

from kvplane.app.cli import main
from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner import backend
from kvplane.dataplane.runner.options import ModelOptions

CPU = torch.device("cpu")
ON_THE_HOST = "gpus/0000:3b:00.0"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine with the given files, on which torch sees no GPU."""

    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    def make(*files, cuda="13.0", visible=None):
        for name in files:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        monkeypatch.setattr(torch.version, "cuda", cuda)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(backend, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(backend, "DRIVER_GPUS", tmp_path / "gpus")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    return make


@pytest.mark.parametrize(
    ("file", "settings", "cause", "cure"),
    [
        ("dev/nvidia0", {"cuda": None}, "built without CUDA", "Install a build of torch"),
        ("dev/nvidia0", {"visible": ""}, "CUDA_VISIBLE_DEVICES= hides it", "Unset"),
        ("dev/nvidia3", {}, "too old (found version 12040)", "shows CUDA 13.0 or later"),
        (ON_THE_HOST, {}, "has no file for it", "--gpus all"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, caplog, file, settings, cause, cure):
    machine(file, **settings)
    assert backend.choose_device("auto", "auto") == CPU
    [warning] = caplog.messages
    assert cause in warning
    assert cure in warning
    for device, kernels in ("auto", "cuda"), ("cuda", "auto"):
        with pytest.raises(SettingsError, match=cure):
            backend.choose_device(device, kernels)


def test_doctor_explains_it_too(machine, capsys):
    machine("dev/nvidia0", cuda=None)
    assert main.run(["doctor", "--device", "cpu"]) == 0
    assert re.search("GPU +This machine has .* Install a build of torch", capsys.readouterr().out)


def test_there_is_no_warning_without_a_gpu_or_if_the_cpu_is_named(machine, caplog):
    machine("dev/null", "dev/nvidiactl")
    assert backend.choose_device("auto", "auto") == CPU
    machine("dev/nvidia0")
    assert backend.choose_device("cpu", "auto") == CPU
    assert backend.choose_device("auto", "cpu") == CPU
    assert caplog.messages == []


@pytest.fixture(params=["gemma3_text", "gemma3"])
def gemma(request, tmp_path):
    """A float16 checkpoint with no weights yet."""
    config = {"model_type": request.param, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("dtype", ["float16", "half"])
def test_gemma_3_is_refused_in_float16_before_its_weights_are_sought(gemma, dtype, capsys):
    with pytest.raises(SettingsError, match=r"overflow float16.*--dtype bfloat16"):
        fetch_model(str(gemma), options=ModelOptions(dtype=dtype))
    assert main.run(["fit", str(gemma), "--memory", "80GiB", "--dtype", dtype]) == 2
    assert "overflow float16" in capsys.readouterr().err


def test_auto_leaves_float16_only_for_a_family_that_overflows_it(gemma):
    assert backend.choose_dtype("auto", read_config(gemma)) == torch.bfloat16
    assert backend.choose_dtype("float32", read_config(gemma)) == torch.float32
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    llama = {"model_type": "llama", "num_attention_heads": 1} | dict.fromkeys(sizes, 8)
    assert backend.choose_dtype("auto", read_config(gemma, llama)) == torch.float16
