"""A real model on three nodes behind two routers, with PostgreSQL, while nodes fail under load."""

import re
import threading
from contextlib import closing, contextmanager
from itertools import cycle, islice

import httpx
import psutil
import pytest

from kvplane.app.cli import main
from support.processes import NodeProcess, events, eventually, free_port
from support.proxy import Proxy
from support.smg import in_front_of

pytestmark = pytest.mark.system

LONG = {"max_tokens": 200, "min_tokens": 200}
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
]


def completion(server, body):
    """For each choice, all that a client sees but the last digits of logprobs."""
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


def test_no_request_fails_or_differs_whatever_befalls_a_node(
    processes, tiny_model, postgres_server
):
    processes.db = postgres_server.new_database()
    assert main.run(["db", "upgrade", "--db", processes.db]) == 0
    scheduler = processes.scheduler()
    ports = {name: free_port() for name in ("killed", "frozen", "cut")}

    def start(name):
        flags = ["--node-name", name, "--port", 0, "--grpc-port", ports[name], "--kv-blocks", 600]
        flags += ["--spool", processes.spool, "--scheduler", scheduler.address]
        return processes.start(NodeProcess, "node", tiny_model, *flags, "--dtype", "float32")

    nodes = {name: start(name) for name in ports}
    proxy = Proxy(ports["cut"])
    addresses = [f"127.0.0.1:{ports['killed']}", f"127.0.0.1:{ports['frozen']}", proxy.address]
    # An overloaded machine can make a healthy node look lost.
    flags = scheduler.address, "--max-resumes", 99, "--node-wait", 100
    routers = [processes.router(tiny_model, addresses, *flags) for _ in range(2)]
    for process in (*nodes.values(), *routers):
        process.ready()
    expected = [completion(nodes["killed"], body) for body in BODIES]

    def await_work(name):
        load.wait_until(lambda: all(uses(router, name) for router in routers))
        load.wait_until(lambda: nodes[name].metric("vllm:num_requests_running"))

    def await_loss(name):
        load.wait_until(lambda: not any(uses(router, name) for router in routers))

    with closing(proxy):
        with closing(Load(routers, expected)) as load:
            await_work("killed")
            nodes["killed"].kill()
            nodes["killed"].http.close()
            await_loss("killed")
            # One that lost three nodes in quick succession would be taken for their killer.
            load.await_new_requests()
            for name, mishap in (("frozen", frozen(nodes["frozen"])), ("cut", cut_off(proxy))):
                await_work(name)
                with mishap:
                    await_loss(name)
                await_work(name)
        assert not load.faults
        nodes["killed"] = start("killed").ready()  # under load this would take minutes
        with closing(Load(routers, expected)) as load:
            await_work("killed")
            await_work("frozen")
            assert nodes.pop("frozen").stop() == 0
        assert not load.faults
        assert re.search(r"Lost the node \w+, with [1-9]", routers[0].log + routers[1].log)

        doomed, spared = routers
        with (
            closing(doomed.stream(max_tokens=9000)) as cut_short,
            closing(spared.stream(max_tokens=9000)) as going_on,
        ):
            doomed.kill()
            with pytest.raises(httpx.TransportError):
                cut_short.read()
            eventually(lambda: sum(map(requests_on, nodes.values())) <= 1)
            assert all(event["choices"] for event in islice(events(going_on), 500))
        for node in nodes.values():
            eventually(node.is_idle)  # so no block is held
            assert node.stop() == 0
    assert spared.stop() == 0
    assert main.run(["audit", "verify", "--db", processes.db]) == 0
    assert all("Traceback" not in process.log for process in processes.started)


def requests_on(node):
    return node.http.get("/load").json()["server_load"]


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
