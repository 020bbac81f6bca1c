"""Sizing and reserving the KV pool."""

import subprocess
import sys

import psutil
import pytest

from kvplane.common.errors import UserError
from kvplane.dataplane.runner import worker
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.tiny_model import build_tiny_llama

MIB = 2**20


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    return ModelRunner(build_tiny_llama(tmp_path_factory.mktemp("model")), device="cpu")


@pytest.fixture
def leave_free(monkeypatch):
    return lambda size: monkeypatch.setattr(worker, "free_memory", lambda: size)


def test_a_block_holds_keys_and_values_of_every_layer(executor):
    layers, kv_heads, head_size, block_size = 2, 2, 16, 16
    assert executor.block_bytes == 2 * layers * kv_heads * head_size * block_size * 4


def test_the_pool_takes_half_of_what_activations_leave(executor, leave_free):
    leave_free(64 * MIB)
    small_steps = executor.blocks_in_free_memory(64, 256)
    assert 28 * MIB < small_steps * executor.block_bytes < 32 * MIB
    assert executor.blocks_in_free_memory(4096, 256) < 0.7 * small_steps
    leave_free(1000)
    assert executor.blocks_in_free_memory(64, 256) == 0


def test_the_pool_is_no_larger_than_the_slots_can_fill(executor, leave_free):
    leave_free(1024 * MIB)
    assert executor.blocks_in_free_memory(64, 3) == 3 * 512 // 16


def test_a_pool_that_cannot_fit_is_refused_with_numbers(executor, leave_free):
    leave_free(10 * MIB)
    with pytest.raises(UserError, match=r"2560 KV blocks take 20 MiB.*10 MiB free.*under 1280"):
        executor.allocate(2560)


def test_weights_that_cannot_fit_are_refused_before_loading(tmp_path, leave_free):
    folder = build_tiny_llama(tmp_path, intermediate_size=2560)
    leave_free(3 * MIB)
    with pytest.raises(UserError, match=r"take 4 MiB.*3 MiB free.*--dtype bfloat16"):
        ModelRunner(folder, device="cpu")
    assert "bfloat16" in ModelRunner(folder, device="cpu", dtype="bfloat16").description


def test_reserving_the_pool_does_not_touch_it(executor):
    before = psutil.Process().memory_info().rss
    executor.allocate(400 * MIB // executor.block_bytes)
    assert psutil.Process().memory_info().rss - before < 40 * MIB


def test_the_pool_may_be_given_in_bytes(family_model):
    executor = ModelRunner(family_model("gemma3"), device="cpu", kv_cache_memory_bytes=MIB)
    layers_in_a_group, head_size, block_size = 2, 256, 16
    assert executor.block_bytes == 2 * layers_in_a_group * head_size * block_size * 4
    assert executor.blocks_in_free_memory(64, 1) == 16


@pytest.mark.parametrize(("size", "message"), [(100, "holds no KV block"), (2**50, "Lower --kv-c")])
def test_bytes_that_cannot_work_are_refused(family_model, size, message):
    executor = ModelRunner(family_model("llama"), device="cpu", kv_cache_memory_bytes=size)
    with pytest.raises(UserError, match=message):
        executor.allocate(executor.blocks_in_free_memory(64, 1))


LOAD = """
import re, sys
from pathlib import Path
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.worker import Worker

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

options = ModelOptions(device="cpu", tensor_parallel_size=int(sys.argv[2]))
worker = Worker(Path(sys.argv[1]), options, 16, index=0)
before = peak()
worker.load()
print(peak() - before)
"""


@pytest.mark.system
def test_a_worker_loads_its_shard_and_makes_no_second_copy(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 64}
    weights = (build_tiny_llama(tmp_path, **sizes) / "model.safetensors").stat().st_size
    assert weights > 400 * MIB
    for workers in (1, 2):
        grown = int(subprocess.check_output([sys.executable, "-c", LOAD, tmp_path, str(workers)]))
        assert 0.9 < grown / (weights / workers) < 1.4
