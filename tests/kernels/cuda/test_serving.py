"""The CUDA back end inside a node: the start-up check, the engine, and what a failure does.

Unlike the tests of the kernels, this file needs the packages of `make gpu-wheels`.
"""

import os
import signal
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from kvplane.common.errors import SettingsError, UserError
from kvplane.contract.footprint import Footprint
from kvplane.dataplane.drafting import draft_model
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.models.blocks.cuts import Axis
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner import backend, collectives, profiling, worker
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.routing_check import check_routing
from kvplane.dataplane.runner.self_check import check_cuda, check_cuda_in_child, report_check
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.cuda.products import has_fp8_products
from kvplane.kernels.cuda.tiling import TILE_KERNELS
from kvplane.kernels.interface import KernelError
from support.cuda.emulator import Emulator
from support.formats import FORMATS
from support.tiny_model import FAMILIES, build_tiny_llama, build_tiny_model
from support.world import World, output_of

HALF = Variant(torch.float16)
BLOCK_SIZE = 8
NEAR_TIE = 0.02
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return build_tiny_llama(tmp_path_factory.mktemp("model"), dtype="float16", **shape)


@pytest.fixture
def checked(folder):
    """The arguments of a check, after the device."""
    return read_config(folder), HALF.dtype, BLOCK_SIZE, True


@pytest.fixture
def runner(device, folder, monkeypatch):
    if isinstance(device, Emulator):
        monkeypatch.setattr(worker, "choose_kernels", lambda *_: CudaKernels(device, HALF))
    runner = ModelRunner(folder, block_size=BLOCK_SIZE, device=device.where.type)
    assert "cuda kernels" in runner.description
    if device.where.type == "cuda":
        assert runner.blocks_in_free_memory(2048, 256) > 1000
    return runner


def test_the_engine_generates_transformers_tokens_through_eviction_and_swap(runner, folder):
    runner.allocate(9)
    swap_blocks = runner.allocate_swap(0.001)
    runner.warm_up(24, 4, 72)
    limits = {"kv_blocks": 9, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    world = World(model=runner, prefix_caching=False, swap_blocks=swap_blocks, **limits)
    prompts = [list(range(first, first + length)) for first, length in [(5, 30), (60, 7), (99, 1)]]
    requests = [world.submit(prompt, 20, sampling=GREEDY, priority=1) for prompt in prompts]
    for _ in range(8):
        world.step()
    world.submit([7] * 60, 1)  # It takes nearly all blocks, and writes over them.
    world.drain()
    assert sum(request.swaps for request in requests) >= 2

    model, exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
    for prompt, tokens in zip(prompts, map(output_of, requests), strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        behind = logits.max(dim=1).values - logits[range(len(tokens)), tokens]
        assert behind.max() < NEAR_TIE
        exact += int((behind == 0).sum())
    print(f"{exact} of 60 tokens are the best by transformers in float32")
    assert exact >= 58


def test_a_draft_model_shares_the_device_and_its_drafts_are_verified(device, folder, monkeypatch):
    if isinstance(device, Emulator):
        monkeypatch.setattr(worker, "choose_kernels", lambda *_: CudaKernels(device, HALF))
    monkeypatch.setattr(draft_model, "LEAST_CHANCE", 0)
    runner = ModelRunner(
        folder,
        block_size=BLOCK_SIZE,
        device=device.where.type,
        draft_folder=folder,
        speculative_config=SpeculativeConfig.of({"model": "it", "num_speculative_tokens": 3}),
    )
    if device.where.type == "cuda":
        assert runner.blocks_in_free_memory(2048, 256) > 1000
    runner.allocate(9)
    runner.warm_up(16, 2, 32)
    limits = {"kv_blocks": 9, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    world = World(model=runner, longest=32, drafter=runner.draft_model, eager=True, **limits)
    prompts = [list(range(5, 16)), [99]]
    requests = [world.submit(prompt, 10, sampling=GREEDY) for prompt in prompts]
    world.drain()
    assert world.totals()["accepted_tokens"] >= 8

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, tokens in zip(prompts, map(output_of, requests), strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.max(dim=1).values - logits[range(len(tokens)), tokens]).max() < NEAR_TIE


def test_the_profiling_step_is_the_largest_and_runs_in_one_block(runner):
    batch = profiling.largest_step(
        Footprint(BLOCK_SIZE), runner.vocab_size, tokens=50, rows=3, draws=8
    )
    assert (sum(batch.lengths), len(batch.wanted())) == (50, 8)
    runner.allocate(1)
    runner.forward(batch)
    runner.sample(batch)
    output = runner.collect()
    assert len(output.logprobs) == len(output.tokens) >= 3


def refusing(error):
    def refuse(*_, **__):
        raise error

    return refuse


def test_a_pool_that_leaves_no_room_for_a_step_is_refused_at_start_up(runner, monkeypatch):
    runner.allocate(9)
    for error in (
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ):
        monkeypatch.setattr(worker.Sampler, "draw", refusing(error))
        with pytest.raises(SettingsError, match=r"does not fit.*Lower --max-num-batched-tokens"):
            runner.warm_up(4, 2, 72)
    monkeypatch.setattr(worker.Sampler, "draw", refusing(RuntimeError("illegal memory access")))
    with pytest.raises(RuntimeError, match="illegal"):
        runner.warm_up(4, 2, 72)


def test_swap_space_that_cannot_be_pinned_is_named(runner, device, monkeypatch):
    monkeypatch.setattr(type(device), "pinned", refusing(RuntimeError("out of memory")))
    with pytest.raises(SettingsError, match=r"refuses to pin 1 MiB.*Lower --swap-space"):
        runner.allocate_swap(0.001)


@pytest.mark.system
@pytest.mark.parametrize("family", ["qwen2 with a window", "qwen3", "gemma3", "qwen3.5"])
def test_sound_kernels_pass_the_start_up_check(device, family, tmp_path):
    shape = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = read_config(build_tiny_model(tmp_path, **FAMILIES[family] | shape))
    assert check_cuda(device, config, torch.bfloat16, 16, graphs=True) is None


def test_the_collectives_run_in_a_group_of_one(device, tmp_path, monkeypatch):
    """It is all that one GPU can show of NCCL."""
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "")  # so that what `join` sets is undone
    collectives.join(str(tmp_path / "rendezvous"), 0, 1, device.where, timeout_s=60)
    try:
        part = torch.arange(6.0, device=device.where).view(2, 3)
        collectives.all_reduce(part)
        collectives.broadcast(part)
        if device.where.type == "cuda":  # The graph is gone again before the group is destroyed.
            device.capture(lambda: collectives.all_reduce(part))()
        assert collectives.gather_columns(part, [3]).tolist() == [[0, 1, 2], [3, 4, 5]]
    finally:
        torch.distributed.destroy_process_group()


class Skipping(Emulator):
    def __init__(self, kernel):
        super().__init__()
        self._skipped = kernel

    def launch(self, launch, grid):
        if launch.kernel != self._skipped:
            super().launch(launch, grid)


class ForgetfulGraphs(Emulator):
    """As if a kernel were launched on a stream that is not being captured."""

    def launch(self, launch, grid):
        if self._recording is None or launch.kernel != "merge_pieces":
            super().launch(launch, grid)


def miswired(kernel, **fields):
    """An emulator on which a kernel is given other parameters than it was meant to be."""

    class Miswired(Emulator):
        def launch(self, launch, grid):
            if launch.kernel == kernel:
                for field, value in fields.items():
                    launch.parameters.view(launch.variant.kernels[kernel].dtype)[field] = value
            super().launch(launch, grid)

    return Miswired


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (miswired("copy_blocks", source_blocks=0), "blocks come back changed from swap space"),
        (miswired("draw", vocabulary=256), "draws differ from the reference's"),
        (partial(Skipping, "penalise"), "draws differ from the reference's"),
        (miswired("decode_attention", scale=0.2), "logits differ from the reference's"),
        (ForgetfulGraphs, "differ from eager execution's when graphs.*--enforce-eager"),
    ],
)
def test_the_start_up_check_catches(checked, faulty, message):
    with pytest.raises(KernelError, match=message):
        check_cuda(faulty(), *checked)


@pytest.mark.parametrize(
    ("device_type", "message"),
    [
        pytest.param(Emulator, None, marks=pytest.mark.system),
        (miswired("prefill_attention", value_scale=0.0041), "logits differ"),
        pytest.param(
            miswired("rotate_and_cache", key_factor=2.75),
            "keys and values differ",
            marks=pytest.mark.system,
        ),
    ],
    ids=["sound", "read 2.5% off", "written 2% off"],
)
def test_the_start_up_check_of_fp8_sees_faults_smaller_than_a_step(checked, device_type, message):
    config, *rest = checked
    with pytest.raises(KernelError, match=message) if message else nullcontext():
        check_cuda(device_type(), replace(config, fp8_kv=True), *rest)


@pytest.mark.system
@pytest.mark.usefixtures("_formats_built_together")
def test_the_start_up_check_sees_a_fault_that_only_a_real_choice_of_experts_shows(tmp_path):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = read_config(build_tiny_model(tmp_path, **FAMILIES["glm4 moe"] | shape))
    config = replace(config, layers=config.layers[-1:])
    check_routing(CudaKernels(Emulator(), HALF), config, HALF.dtype, "")
    faulty = miswired("choose_experts", groups=1, chosen_groups=1)
    with pytest.raises(KernelError, match="mixtures of 3 of 12 experts differ"):
        check_cuda(faulty(), config, HALF.dtype, BLOCK_SIZE, graphs=False)


def quantised(config, name):
    matrices = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn.v_proj"]
    names = ["model.embed_tokens", *(f"model.layers.0.{matrix}" for matrix in matrices)]
    return replace(config, formats={f"{each}.weight": FORMATS[name] for each in names})


@pytest.mark.system
@pytest.mark.usefixtures("_formats_built_together")
def test_the_start_up_check_runs_every_kernel_for_quantised_weights(folder):
    config = quantised(read_config(folder, {"intermediate_size": 1024}), "NVFP4")  # enough to split
    device = Emulator()
    check_cuda(device, config, HALF.dtype, BLOCK_SIZE, graphs=False)
    assert device.launches.keys() >= TILE_KERNELS.keys()
    with pytest.raises(KernelError, match="differ from the reference's"):
        check_cuda(Skipping("multiply_64"), config, HALF.dtype, BLOCK_SIZE, graphs=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q4_K", "FP8 by row"])
def test_quantised_weights_pass_the_start_up_check_on_a_gpu(gpu, checked, name):
    config = quantised(checked[0], name)
    fp8_products = has_fp8_products(gpu, torch.bfloat16, [FORMATS[name]])
    assert check_cuda(gpu, config, torch.bfloat16, BLOCK_SIZE, True, fp8_products) is None


@pytest.mark.system
@pytest.mark.usefixtures("_formats_built_together")
@pytest.mark.parametrize("sound", [True, False], ids=["sound", "refused"])
def test_fp8_products_are_used_only_if_they_pass_their_check(checked, sound, monkeypatch, caplog):
    def check_here(open_device, *checked, fp8_products=False):
        if fp8_products:  # The check without them has its own tests.
            report_check(SimpleNamespace(send=failures.append), open_device, *checked, True)
        if any(failures):
            raise KernelError(failures[0])

    failures = []
    device = Emulator()
    monkeypatch.setattr(backend, "Gpu", lambda _: device)
    monkeypatch.setattr(backend, "check_cuda_in_child", check_here)
    if not sound:
        monkeypatch.setattr(torch, "_scaled_mm", refusing(RuntimeError("no row-wise scaling")))
    config = quantised(checked[0], "FP8 by row")
    kernels = backend.choose_kernels("cuda", torch.device("cuda"), config, HALF.dtype, BLOCK_SIZE)
    assert device.launches["round_to_fp8"]
    assert ("FP8 products" in kernels.description) == sound
    assert ("no row-wise scaling" in caplog.text) != sound


def test_the_start_up_check_names_a_vocabulary_that_is_too_large(checked):
    config, *rest = checked
    with pytest.raises(KernelError, match="vocabulary of up to 524288, and the model's is 524289"):
        check_cuda(Emulator(), replace(config, vocabulary=Axis.of(2**19 + 1)), *rest)


def test_a_host_that_pins_nothing_passes_the_start_up_check(checked, monkeypatch):
    monkeypatch.setattr(Emulator, "pinned", refusing(RuntimeError("out of memory")))
    assert check_cuda(Emulator(), *checked[:-1], graphs=False) is None


@pytest.mark.system
def test_the_check_passes_in_a_child_process(checked):
    assert check_cuda_in_child(Emulator, *checked) is None


@pytest.mark.system
@pytest.mark.parametrize(
    ("open_device", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), "crashed with status -9"),
        (partial(os.stat, "/no/driver"), "failed with FileNotFoundError"),
    ],
)
def test_a_child_that_fails_is_reported(checked, open_device, message):
    with pytest.raises(KernelError, match=message):
        check_cuda_in_child(open_device, *checked)


def test_float32_on_a_gpu_uses_the_reference_loudly_unless_cuda_is_named(folder, caplog):
    arguments = torch.device("cuda"), read_config(folder), torch.float32, BLOCK_SIZE
    assert "reference" in backend.choose_kernels("auto", *arguments).description
    assert "do not compute in float32" in caplog.text
    assert "FALLING BACK" in caplog.text
    with pytest.raises(UserError, match=r"float32.*--kernels reference"):
        backend.choose_kernels("cuda", *arguments)


def test_heads_without_kernels_are_named_before_the_check_starts(tmp_path):
    config = read_config(build_tiny_llama(tmp_path, head_dim=96))
    with pytest.raises(UserError, match="and the model's are of 96"):
        backend.choose_kernels("cuda", torch.device("cuda"), config, HALF.dtype, BLOCK_SIZE)


def test_naming_cuda_without_a_gpu_says_what_is_missing(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SettingsError, match="--kernels cuda needs a GPU"):
        ModelRunner(folder, kernels="cuda")
    with pytest.raises(SettingsError, match="cannot run on --device cpu"):
        ModelRunner(folder, kernels="cuda", device="cpu")
