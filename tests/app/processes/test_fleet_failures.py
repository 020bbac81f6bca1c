"""A real model on three nodes behind two routers, with PostgreSQL, while nodes fail under load."""

import json
import re
import threading
from contextlib import closing, contextmanager
from itertools import cycle, islice

import httpx
import psutil
import pytest

from kvplane.app.cli import main
from support.needs import REAL_MODEL
from support.processes import NodeProcess, events, eventually, free_port
from support.proxy import Proxy
from support.smg import in_front_of

LONG = {"max_tokens": 200, "min_tokens": 200}
TOOL_FLAGS = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
CODE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^([a-m][0-9]){60}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
BODIES = [
    LONG | {"temperature": 0},
    LONG | {"seed": 1, "top_p": 0.9, "n": 3},
    LONG | {"seed": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    LONG | {"seed": 3, "logprobs": 2, "echo": True},
    {"seed": 4, "max_tokens": 300, "structured_outputs": {"regex": "([a-m][0-9]){90}end"}},
    {
        "seed": 5,
        "max_tokens": 300,
        "structured_outputs": {"regex": "[ab]{150}xyzc+"},
        "stop": "bxy",
    },
    {
        "seed": 6,
        "max_tokens": 400,
        "messages": [{"role": "user", "content": "Open the safe."}],
        "tools": [{"type": "function", "function": {"name": "open", "parameters": CODE}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]


def completion(server, body):
    """For each choice, all that a client sees but the last digits of logprobs."""
    if "tools" in body:
        return tool_call(server, body)
    asked = {"prompt": f"Case {body.get('seed')}", "stream": True, "return_token_ids": True} | body
    choices = {}
    with server.http.stream("POST", "/v1/completions", json=asked) as response:
        assert response.status_code == 200, response.read()
        for event in events(response):
            assert "error" not in event, event
            for part in event["choices"]:
                seen = choices.setdefault(part["index"], {"text": "", "ids": [], "scored": []})
                seen["text"] += part["text"]
                seen["ids"] += part.get("token_ids") or []
                seen["scored"] += (part["logprobs"] or {}).get("tokens", [])
                seen["finish_reason"] = part["finish_reason"]
    return choices


def tool_call(server, body):
    with server.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as reply:
        assert reply.status_code == 200, reply.read()
        deltas = [choice["delta"] for event in events(reply) for choice in event["choices"]]
    parts = [call["function"] for delta in deltas for call in delta.get("tool_calls") or []]
    assert [part["name"] for part in parts if part.get("name")] == ["open"]
    return json.loads("".join(part.get("arguments", "") for part in parts))


class Load:
    """A client for each body, which asks one of the routers again and again."""

    def __init__(self, routers, expected):
        self.faults = []
        self._answered = set()  # the threads
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(router, body, answer), daemon=True)
            for router, body, answer in zip(cycle(routers), BODIES, expected, strict=False)
        ]
        for thread in self._threads:
            thread.start()

    def _ask(self, router, body, expected):
        try:
            while not self._stopping.is_set():
                assert completion(router, body) == expected, body
                self._answered.add(threading.current_thread())
        except Exception as error:
            self.faults.append(error)

    def wait_until(self, probe):
        eventually(lambda: self.faults or probe())
        assert not self.faults

    def await_new_requests(self):
        self._answered.clear()
        self.wait_until(lambda: len(self._answered) == len(self._threads))

    def close(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join(200)
            assert not thread.is_alive()


@contextmanager
def frozen(node):
    parent = psutil.Process(node.popen.pid)
    family = [parent, *parent.children()]
    for process in family:
        process.suspend()
    try:
        yield
    finally:
        for process in family:
            process.resume()


@contextmanager
def cut_off(proxy):
    proxy.cut()
    yield
    proxy.mend()


def uses(router, name):
    """By the last that its log says of that node."""
    return re.findall(f"(Using|Lost) the node {name}\\b", router.log)[-1:] == ["Using"]


class Fleet:
    """Node `killed` only prefills, so nearly all that it has is being moved at any time."""

    def __init__(self, processes, model, postgres_server):
        processes.db = postgres_server.new_database()
        assert main.run(["db", "upgrade", "--db", processes.db]) == 0
        self._processes = processes
        self._model = model
        self._scheduler = processes.scheduler()
        self._ports = {name: free_port() for name in ("killed", "frozen", "cut")}
        self.nodes = {name: self.start(name) for name in self._ports}
        self.proxy = Proxy(self._ports["cut"])
        direct = [f"127.0.0.1:{self._ports[name]}" for name in ("killed", "frozen")]
        # An overloaded machine can make a healthy node look lost.
        flags = self._scheduler.address, "--max-resumes", 99, "--node-wait", 100, *TOOL_FLAGS
        addresses = [*direct, self.proxy.address]
        self.routers = [processes.router(model, addresses, *flags) for _ in range(2)]
        for process in (*self.nodes.values(), *self.routers):
            process.ready()
        self._expected = [completion(self.nodes["killed"], body) for body in BODIES]

    def start(self, name):
        flags = ["--node-name", name, "--port", 0, "--grpc-port", self._ports[name]]
        flags += ["--spool", self._processes.spool, "--scheduler", self._scheduler.address]
        flags += ["--kv-blocks", 600, "--dtype", "float32", *TOOL_FLAGS]
        flags += ["--role", "prefill" if name == "killed" else "both"]
        return self._processes.start(NodeProcess, "node", self._model, *flags)

    @contextmanager
    def under_load(self):
        with closing(Load(self.routers, self._expected)) as self.load:
            yield
        assert not self.load.faults

    def await_work(self, name):
        self.load.wait_until(lambda: all(uses(router, name) for router in self.routers))
        self.load.wait_until(lambda: self.nodes[name].metric("vllm:num_requests_running"))

    def await_loss(self, name):
        self.load.wait_until(lambda: not any(uses(router, name) for router in self.routers))

    def kill_freeze_and_cut_off(self):
        self.await_work("killed")
        self.nodes["killed"].kill()
        self.nodes["killed"].http.close()
        self.await_loss("killed")
        # One that lost three nodes in quick succession would be taken for their killer.
        self.load.await_new_requests()
        for name, mishap in (
            ("frozen", frozen(self.nodes["frozen"])),
            ("cut", cut_off(self.proxy)),
        ):
            self.await_work(name)
            with mishap:
                self.await_loss(name)
            self.await_work(name)

    def stop_and_check(self, routers):
        assert re.search(r"Lost the node \w+, with [1-9]", "".join(r.log for r in self.routers))
        for node in self.nodes.values():
            eventually(node.is_idle)  # so no block is held
            assert node.stop() == 0
        assert [router.stop() for router in routers] == [0] * len(routers)
        assert main.run(["audit", "verify", "--db", self._processes.db]) == 0
        assert all("Traceback" not in process.log for process in self._processes.started)

    def close(self):
        self.proxy.close()


@pytest.mark.system
def test_no_request_fails_or_differs_whatever_befalls_a_node(
    processes, tiny_model, postgres_server
):
    with closing(Fleet(processes, tiny_model, postgres_server)) as fleet:
        nodes = fleet.nodes
        with fleet.under_load():
            fleet.kill_freeze_and_cut_off()
        nodes["killed"] = fleet.start("killed").ready()  # under load this would take minutes
        with fleet.under_load():
            fleet.await_work("killed")
            fleet.await_work("frozen")
            assert nodes.pop("frozen").stop() == 0

        doomed, spared = fleet.routers
        with (
            closing(doomed.stream(max_tokens=9000)) as cut_short,
            closing(spared.stream(max_tokens=9000)) as going_on,
        ):
            doomed.kill()
            with pytest.raises(httpx.TransportError):
                cut_short.read()
            eventually(lambda: sum(map(requests_on, nodes.values())) <= 1)
            assert all(event["choices"] for event in islice(events(going_on), 500))
        fleet.stop_and_check([spared])


@pytest.mark.large
def test_a_trained_model_outlives_them_too_and_then_each_node_s_restart(processes, postgres_server):
    with closing(Fleet(processes, REAL_MODEL, postgres_server)) as fleet:
        with fleet.under_load():
            fleet.kill_freeze_and_cut_off()
            for name in fleet.nodes:
                if name != "killed":
                    fleet.await_work(name)
                    assert fleet.nodes[name].stop() == 0
                    fleet.await_loss(name)
                fleet.nodes[name] = fleet.start(name).ready()
                fleet.await_work(name)
            fleet.load.await_new_requests()
        fleet.stop_and_check(fleet.routers)


def requests_on(node):
    return node.http.get("/load").json()["server_load"]


@pytest.mark.system
def test_one_command_runs_a_fleet_that_smg_can_use_as_one_node(processes, tiny_model):
    flags = "--data-parallel-size", 2, "--fake-step-ms", 5, "--node-name", "box"
    router = processes.serve(tiny_model, *flags, "--served-model-name", "tiny")
    eventually(lambda: uses(router, "box-0") and uses(router, "box-1"))
    gateway = in_front_of(processes, [router])
    assert gateway.chat().json()["usage"]["completion_tokens"] == 8
    gateway.kill()
    family = psutil.Process(router.popen.pid).children(recursive=True)
    assert router.stop() == 0
    assert not psutil.wait_procs(family, timeout=100)[1]
