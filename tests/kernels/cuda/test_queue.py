"""The host runs ahead of a GPU. It must wait for what it reads or times, and for nothing else."""

from array import array

import pytest
import torch

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner import worker
from kvplane.dataplane.runner.interface import Batch, PromptStretch, SamplerState
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from support.cuda.emulator import Emulator
from support.tiny_model import build_tiny_llama
from support.world import World, output_of

VARIANT = Variant(torch.float16)
BLOCK_SIZE = 8
BLOCKS = 9
PROMPT = [5, 6, 7, 8, 9]
STEERED = SamplingParams(
    top_p=0.9, seed=1, frequency_penalty=0.5, logit_bias=((7, 1.0),), logprobs=2, prompt_logprobs=1
)


@pytest.fixture(scope="module")
def runner_on(tmp_path_factory):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = build_tiny_llama(tmp_path_factory.mktemp("model"), dtype="float16", **shape)

    def runner_on(device):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker, "choose_kernels", lambda *_: CudaKernels(device, VARIANT))
            runner = ModelRunner(folder, block_size=BLOCK_SIZE, device="cpu")
        runner.allocate(BLOCKS)
        runner.allocate_swap(0.001)
        runner.warm_up(16, 2, BLOCKS * BLOCK_SIZE)
        runner._worker._cache.zero_()  # Its memory may still hold the last runner's KV.
        device.queue.synchronize()
        return runner

    return runner_on


def test_the_emulator_does_only_the_work_that_is_waited_for(emulator):
    kernels = CudaKernels(emulator, VARIANT)
    logits = torch.zeros(1, 8).copy_(kernels.upload([[0, 0, 1, 0, 0, 0, 0, 0]], "f4"))
    tokens = kernels.draw(logits, [SamplingParams(temperature=0)], [0])
    on_host = kernels.download(tokens + 1)
    wait = kernels.fence()
    doubled = 2 * tokens
    assert tokens[:0].tolist() == []
    assert on_host.tolist() != [3]
    assert not emulator.bytes_read
    wait()
    assert on_host.tolist() == [3]
    assert len(emulator.queue) == 1
    assert doubled.tolist() == [4]


def test_collect_waits_for_a_step_that_samples_nothing(emulator, runner_on):
    runner = runner_on(emulator)
    batch = Batch()
    batch.add(PROMPT, 0, [1], sampling=None)
    runner.forward(batch)
    runner.sample(batch)
    assert len(emulator.queue) > 0
    assert runner.collect().counts == [0]
    assert len(emulator.queue) == 0


def test_a_swap_is_over_when_it_returns(emulator, runner_on):
    runner = runner_on(emulator)
    runner.swap([(1, 0)], [(2, 3)])
    assert emulator.launches["copy_blocks"] == 2
    assert len(emulator.queue) == 0


def overlapped_steps(runner):
    """Yield each step's output. The next step's forward pass is queued before it is collected."""
    state = SamplerState(
        sampling=STEERED,
        tokens=array("i", PROMPT),
        prompt_tokens=len(PROMPT),
        stop_token_ids=frozenset(),
    )
    stretch = PromptStretch(first=0, following=PROMPT[1:], alternatives=1)
    batch = Batch(states={0: state}, prompt_stretches={0: stretch})
    batch.add(PROMPT.copy(), 0, [1, 2], STEERED)
    runner.forward(batch)
    for start in range(len(PROMPT), 10):
        runner.sample(batch)
        batch = Batch(states={0: state})
        batch.add([-1], start, [1, 2], STEERED)
        runner.duplicate([(1, 3)])
        runner.forward(batch)
        output = runner.collect()
        state.tokens.extend(output.tokens)
        yield output


def test_collect_waits_for_its_step_and_not_for_the_next_forward_pass(runner_on):
    expected = list(overlapped_steps(runner_on(Emulator())))
    assert len(expected[0].prompt_logprobs[0]) == len(PROMPT) - 1
    assert all(output.logprobs for output in expected)
    device = Emulator()
    runner = runner_on(device)
    with device.queue.running_late():
        for step, output in enumerate(overlapped_steps(runner)):
            assert output == expected[step]
            assert device.executed["draw"] == device.launches["draw"]
            assert device.executed["embed"] == device.launches["embed"] - 1
            assert device.queue.waits == step + 1


class OneStagingArea(Emulator):
    """It hands out memory again whose copy may not have run."""

    def __init__(self):
        super().__init__()
        self._areas = {}

    def staging(self, count, dtype=torch.int32):
        return self._areas.setdefault((count, dtype), super().staging(count, dtype))


@pytest.mark.parametrize(("kind", "sound"), [(Emulator, True), (OneStagingArea, False)])
def test_staging_memory_is_not_written_again_before_its_copy(runner_on, kind, sound):
    def logits_after_three_decodes(runner):
        for start, token in enumerate(PROMPT[:3]):
            batch = Batch()
            batch.add([token], start, [1], STEERED)
            logits = runner.logits(batch)
        return logits.tolist()

    expected = logits_after_three_decodes(runner_on(Emulator()))
    device = kind()
    runner = runner_on(device)
    with device.queue.running_late():
        assert (logits_after_three_decodes(runner) == expected) == sound


def generate(runner, overlap=False):
    """Tokens and logprobs of three requests that share two slots, and are swapped out."""
    limits = {"kv_blocks": BLOCKS, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    world = World(
        model=runner, block_size=BLOCK_SIZE, swap_blocks=8, prefix_caching=False, **limits
    )
    settings = STEERED, SamplingParams(top_k=5, seed=2), STEERED
    requests = [
        world.submit(range(10, 10 + length), 8, sampling=how, priority=1)
        for length, how in zip((20, 3, 6), settings, strict=True)
    ]
    arrivals = {5: [7] * 60}  # It takes nearly all blocks, and writes over them.

    def arrive():
        if len(world.turns) in arrivals:
            world.submit(arrivals.pop(len(world.turns)), 1)

    while any(request.outcome is None for request in requests):
        if not overlap or world.takes_commands:
            arrive()
        world.step(arrive if overlap else None)
    assert bool(world.totals()["overlapped"]) == overlap
    assert any(request.swaps for request in requests)
    logprobs = [(turn.logprobs, turn.prompt_logprobs) for turn in world.turns]
    assert sum(len(of_output) for of_output, _ in logprobs) == 16
    return list(map(output_of, requests)), logprobs


@pytest.mark.parametrize("overlap", [False, True])
def test_the_engine_gives_the_same_however_late_the_device_is(runner_on, overlap):
    expected = generate(runner_on(Emulator()), overlap)
    device = Emulator()
    runner = runner_on(device)
    with device.queue.running_late():
        assert generate(runner, overlap) == expected
