"""Each family's logits on the CUDA kernels against those of transformers, through the engine."""

import pytest
import torch

from kvplane.dataplane.runner import worker
from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from support import seeing
from support.cuda.emulator import Emulator
from support.recorded_logits import (
    BLOCK_SIZE,
    CHUNK,
    Recording,
    batched_in_chunks_and_then_alone_from_the_cache,
    logit_errors,
    preempted,
    transformers_model,
)
from support.thread_workers import ThreadWorker
from support.tiny_model import FAMILIES, build_tiny_model

TOLERANCE = 0.04
"""Logits spread by 0.6 to 1, and a misplaced tensor or state moves them by as much."""

SEEDS_WITH_EXPERTS = 3
"""In 16 bits a near tie may choose another expert, and change all that follows. A fault would show
with every seed, so one good one is enough."""


def tiny_model_for_cuda(folder, family, seed):
    fields = dict(FAMILIES[family])
    fields["head_dim"] = max(64, fields.get("head_dim", 0))
    if "granite" in family:  # whose config has no head size
        fields |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    if "global_head_dim" in fields:
        fields["global_head_dim"] = 2 * fields["head_dim"]
    return build_tiny_model(folder, seed=seed, dtype="float16", **fields)


def largest_error(folder, runner):
    model = transformers_model(folder)
    errors = [logit_errors(model, batched_in_chunks_and_then_alone_from_the_cache(runner, 4))]
    errors += (logit_errors(model, preempted(runner, swap, after=[2])) for swap in (False, True))
    return torch.cat(errors).max()


@pytest.mark.system
@pytest.mark.parametrize("family", FAMILIES)
def test_in_chunks_from_the_cache_and_after_preemption(device, family, tmp_path, monkeypatch):
    kernels = CudaKernels(device, variant_for(torch.float16))
    monkeypatch.setattr(worker, "choose_kernels", lambda *_: kernels)
    # Tiny models do not overflow it, and it hides less than bfloat16.
    monkeypatch.setattr(worker, "choose_dtype", lambda *_: torch.float16)
    has_experts = any(value for field, value in FAMILIES[family].items() if "experts" in field)
    for seed in range(SEEDS_WITH_EXPERTS if has_experts else 1):
        folder = tiny_model_for_cuda(tmp_path / str(seed), family, seed)
        error = largest_error(folder, Recording(folder, device=device.where.type))
        if error < TOLERANCE:
            break
    assert error < TOLERANCE


@pytest.mark.system
@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_images_after_the_warm_up(device, name, tmp_path, monkeypatch):
    kernels = CudaKernels(device, variant_for(torch.float16))
    monkeypatch.setattr(worker, "choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(worker, "choose_dtype", lambda *_: torch.float16)
    folder = seeing.build_seeing_model(tmp_path, name, head_dim=64, dtype="float16")
    runner = seeing.Seeing(folder, device=device.where.type)
    runner.warm_up(CHUNK, max_num_seqs=2, max_model_len=128)
    world = runner.world()
    for pictures in ([1, 2], [3]):
        seeing.submit(world, seeing.prompt_of(name, pictures), tokens=3)
    world.drain()
    assert seeing.largest_error(seeing.transformers_model(folder), world) < TOLERANCE


@pytest.mark.system
def test_a_hybrid_on_two_workers_after_the_profiling_step(tmp_path, monkeypatch):
    def choose_kernels(*_):
        # A sum between threads cannot be captured.
        return CudaKernels(Emulator(), variant_for(torch.float16), graphs=False)

    monkeypatch.setattr(worker, "choose_kernels", choose_kernels)
    folder = tiny_model_for_cuda(tmp_path, "qwen3.5", seed=0)
    options = {"device": "cpu", "tensor_parallel_size": 2}
    second = ThreadWorker(monkeypatch, folder, BLOCK_SIZE, **options)
    runner = Recording(folder, remotes=[second], **options)
    runner.warm_up(CHUNK, 2, 100)
    assert largest_error(folder, runner) < TOLERANCE
