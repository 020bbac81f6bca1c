"""Real nodes whose workers are processes that talk over gloo."""

import os
import signal

import psutil
import pytest

from support.processes import events, eventually, kvplane

pytestmark = pytest.mark.system

PROMPTS = [[(7 * n + 13 * i) % 300 + 1 for i in range(n)] for n in (5, 23, 31, 38)]
OUTPUT_TOKENS = 40


def remotes_of(node):
    family = psutil.Process(node.popen.pid).children(recursive=True)
    return [child for child in family if "kvplane.app.processes.workers" in child.cmdline()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tokens_of_one_worker(folder, kv_blocks):
    from kvplane.dataplane.protocol.sampling import SamplingParams
    from kvplane.dataplane.runner.model_runner import ModelRunner
    from support.world import World, output_of

    executor = ModelRunner(folder, device="cpu", block_size=4)
    executor.allocate(kv_blocks)
    settings = {"block_size": 4, "kv_blocks": kv_blocks, "max_num_seqs": 1}
    world = World(model=executor, **settings)
    requests = [world.submit(p, OUTPUT_TOKENS, sampling=SamplingParams(seed=1)) for p in PROMPTS]
    world.drain()
    return list(map(output_of, requests))


@pytest.mark.parametrize(
    ("family", "workers", "kv_blocks", "swap_space"),
    [("llama", 2, 30, 0), ("gemma3", 2, 100, 0.01), ("qwen2", 3, 30, 0)],
    ids=["a KV head each", "one KV head, swapped", "uneven"],
)
def test_workers_give_the_tokens_of_one_under_preemption(
    processes, tmp_path, monkeypatch, family, workers, kv_blocks, swap_space
):
    from support.tiny_model import FAMILIES, build_tiny_model

    folder = build_tiny_model(tmp_path / "model", **FAMILIES[family])
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flags = ["--block-size", 4, "--kv-blocks", kv_blocks, "--max-num-batched-tokens", 16]
    flags += ["--swap-space", swap_space, "--no-scheduler-reserve-full-isl", "--device", "cpu"]
    node = processes.serve(folder, "--tensor-parallel-size", workers, *flags)
    asked = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "return_token_ids": True}
    choices = node.complete(PROMPTS, temperature=1, seed=1, **asked).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == tokens_of_one_worker(folder, kv_blocks)
    assert node.metric("vllm:num_preemptions_total") > 0

    remotes = remotes_of(node)
    assert len(remotes) == workers - 1
    sockets = [
        each for worker in (remotes[0].parent(), *remotes) for each in worker.net_connections()
    ]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert node.stop() == 0
    assert "ERROR" not in node.log
    eventually(lambda: all(map(has_ended, remotes)))
    assert not list(tmp_path.glob("kvplane-workers-*"))


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "Worker 1 has ended"), (signal.SIGSTOP, "Worker 1 has been silent for 10 s")],
    ids=["killed", "frozen"],
)
def test_a_lost_worker_ends_the_requests_and_the_node(processes, tiny_model, number, message):
    node = processes.serve(tiny_model, "-tp", 2, "--distributed-timeout-seconds", 10)
    [remote], stream = remotes_of(node), events(node.stream())
    next(stream)
    remote.send_signal(number)
    *_, last = stream
    assert "error" in last
    assert node.popen.wait(60) == 1
    assert message in node.log
    assert "Traceback" not in node.log
    eventually(lambda: has_ended(remote))


def test_an_idle_node_notices_a_lost_worker(processes, tiny_model):
    node = processes.serve(tiny_model, "-tp", 2)
    remotes_of(node)[0].kill()
    assert node.popen.wait(60) == 1
    assert "Worker 1 has ended" in node.log


def test_a_worker_does_not_outlive_a_killed_engine(processes, tiny_model):
    node = processes.serve(tiny_model, "-tp", 2)
    [remote], stream = remotes_of(node), events(node.stream())
    next(stream)
    os.kill(remote.ppid(), signal.SIGKILL)
    eventually(lambda: has_ended(remote))
    assert node.popen.wait(60) == 1


def test_too_many_workers_are_refused_before_any_starts(tiny_model):
    result = kvplane("generate", tiny_model, "Hello", "-tp", 5)
    assert result.returncode == 2
    assert "a whole head of every layer. Choose from 1 to 4." in result.stderr
