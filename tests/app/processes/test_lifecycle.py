"""Starting, stopping and losing processes."""

import json
import os
import signal
import threading
from contextlib import closing

import openai
import psutil
import pytest

from support.needs import REAL_MODEL
from support.processes import events, eventually, free_port, in_some_attempt, kvplane, story


def children(process, module):
    found = psutil.Process(process.popen.pid).children()
    return [child for child in found if f"kvplane.app.processes.{module}" in child.cmdline()]


@pytest.mark.system
def test_the_openai_client_chats_with_the_real_model_and_explain_tells_it(real_model, processes):
    node = processes.serve(REAL_MODEL)
    with openai.OpenAI(base_url=f"{node.url}/v1", api_key="none") as client:
        question = {"role": "user", "content": "What is the capital of France?"}
        answer = client.chat.completions.create(
            model=REAL_MODEL, messages=[question], temperature=0
        )
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    assert node.metric("kvplane:decisions_total") > 0
    assert node.metric("kvplane:fallback_decisions_total") == 0
    assert "cpu kernels" in node.log
    assert "max_model_len is 8192" in node.log
    assert node.stop() == 0
    told = kvplane("explain", answer.id, "--db", processes.db).stdout
    assert told.startswith(f"{answer.id} took ")
    assert "outcome  stop" in told
    assert f"granted {answer.usage.prompt_tokens} tokens" in told


def test_sigterm_to_the_whole_group_finishes_requests_and_flushes_the_audit(tiny_model, processes):
    node = processes.serve(tiny_model, "--kv-blocks", 500, "--fake-step-ms", 10)
    assert "max_model_len is 8000, fitted to the pool" in node.log
    [scheduler], [engine] = children(node, "scheduler"), children(node, "engine")
    scheduler.kill()
    eventually(lambda: node.log.count("decides, by priority") == 2)

    with closing(node.stream(max_tokens=300, return_token_ids=True)) as response:
        chunks = events(response)
        first = next(chunks)
        engine.suspend()  # so that the request cannot end before the checks below
        for process in (node.popen, engine, *children(node, "scheduler")):
            process.send_signal(signal.SIGTERM)
        eventually(lambda: node.http.get("/health").status_code == 503)
        assert node.complete().status_code == 503
        engine.resume()
        assert sum(len(c["choices"][0]["token_ids"]) for c in [first, *chunks]) == 300
    assert node.popen.wait(100) == 0
    assert processes.unshipped() == []
    assert story(processes.db, first["id"])["output_tokens"] == 300
    assert "Traceback" not in node.log


@pytest.mark.system
def test_a_node_outlives_its_scheduler_and_not_its_engine(tiny_model, processes):
    port = free_port()
    scheduler = processes.scheduler("--port", port)
    flags = "--scheduler", scheduler.address, "--stall-timeout", 1, "--fake-step-ms", 1
    node = processes.node(tiny_model, *flags)
    expected = node.complete().json()["choices"]
    assert scheduler.stop() == 0
    alone = node.complete().json()
    assert alone["choices"] == expected
    fallbacks = node.metric("kvplane:fallback_decisions_total")
    assert fallbacks > 0

    processes.scheduler("--port", port, "--scheduling-policy", "fcfs")
    node.wait_for("decides, by fcfs")
    assert story(processes.db, alone["id"])["output_tokens"] == alone["usage"]["completion_tokens"]
    assert node.complete().json()["choices"] == expected
    assert node.metric("kvplane:fallback_decisions_total") == fallbacks

    [engine] = children(node, "engine")
    with closing(node.stream()) as response:
        chunks = events(response)
        next(chunks)
        engine.suspend()
        eventually(lambda: node.http.get("/health").status_code == 503)
        engine.kill()
        assert list(chunks)[-1]["error"]["code"] == 503
    assert node.popen.wait(100) == 1


@pytest.mark.system
def test_an_slo_node_swaps_for_a_better_class_and_sheds_with_a_real_status(tiny_model, processes):
    classes = processes.folder / "classes.json"
    gold = {"name": "gold", "priority": 0, "ttft_s": 0.5, "tpot_s": 1}
    classes.write_text(json.dumps([gold, {**gold, "name": "bulk", "priority": 1, "tpot_s": 100}]))
    policy = ["--scheduling-policy", "slo", "--classes", classes, "--fair-shares"]
    limits = ["--max-num-seqs", 1, "--swap-space", 0.1, "--queue-timeout", 2]
    node = processes.serve(tiny_model, *policy, *limits)
    [engine] = children(node, "engine")

    def evict():
        """A gold request that a stall has made late evicts nobody."""
        with closing(node.stream(service_tier="bulk")) as response:
            answer = node.complete(service_tier="gold")
        victim = story(processes.db, response.headers["x-request-id"])
        return answer.status_code == 200 and victim["preemptions"] and victim["id"]

    def shed():
        engine.suspend()  # so that the request's time in the queue runs out
        threading.Timer(2.5, engine.resume).start()
        with closing(node.stream()) as response:
            return response.status_code == 429 and response.headers

    told = kvplane("explain", in_some_attempt(evict), "--db", processes.db).stdout
    assert "tokens is swapped" in told
    assert "retry-after" in in_some_attempt(shed)
    assert node.metric("kvplane:fallback_decisions_total") == 0


def test_a_max_model_len_that_does_not_fit_stops_start_up_with_the_numbers(tiny_model, processes):
    places = ["--port", 0, "--grpc-port", 0, "--db", processes.db, "--spool", processes.spool]
    limits = ["--kv-blocks", 4, "--max-model-len", 100]
    run = kvplane("serve", tiny_model, *places, *limits, "--fake-step-ms", 0)
    assert run.returncode == 2
    assert "100 tokens needs 7 KV blocks, but the pool has 4" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.system
def test_a_scheduler_obeys_a_signal_that_another_of_its_threads_gets(processes):
    """The kernel may choose any thread, as it does for a process that was frozen at the time."""
    scheduler = processes.scheduler()
    process = psutil.Process(scheduler.popen.pid)
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
    other = max(thread.id for thread in process.threads() if thread.id != process.pid)
    os.kill(other, signal.SIGTERM)  # Linux prefers the thread that is named
    assert scheduler.popen.wait(60) == 0
