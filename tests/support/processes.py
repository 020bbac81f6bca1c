"""kvplane's commands as real processes on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvplane.dataplane.audit import spool

KVPLANE = str(Path(sys.executable).with_name("kvplane"))


# Below those that the kernel gives to clients and to `--port 0`.
_PORTS = range(11000, 16000)
_claims = []


def free_port():
    """No other test gets it while this process lives, which holds its UDP twin as a claim."""
    for port in _PORTS:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise AssertionError(f"no port in {_PORTS} is free")


def in_some_attempt(attempt, most=5):
    """For what needs things to overlap in time, which a stall of the machine can prevent."""
    for _ in range(most):
        if result := attempt():
            return result
    raise AssertionError(f"none of {most} attempts succeeded")


def eventually(probe, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def kvplane(*args, **options):
    command = [KVPLANE, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def story(db_url, request_id):
    """The request's story, once the audit has its end."""
    from kvplane.common.errors import UserError
    from kvplane.controlplane.audit.query.story import stories
    from kvplane.controlplane.audit.store.database import Database

    def ended():
        try:
            [found] = stories(database, request_id)
        except UserError:
            return None
        return found if found["outcome"] not in ("unfinished", "moved") else None

    database = Database(db_url, create=False)
    try:
        return eventually(ended)
    finally:
        database.close()


class Process:
    def __init__(self, log_path, args):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.popen = subprocess.Popen([KVPLANE, *map(str, args)], stdout=log, stderr=log)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for(self, pattern):
        def logged():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(logged, timeout_s=200)

    def stop(self):
        self.popen.send_signal(signal.SIGTERM)
        return self.popen.wait(100)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class NodeProcess(Process):
    def ready(self):
        self.url, self.grpc_address = self.wait_for(r"at (http://\S+) \(gRPC: (\S+)\)").groups()
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def connected(self):
        """A node does not wait long for its scheduler, and would decide in process."""
        self.wait_for("decides, by")
        return self

    def is_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        samples = self._samples()
        return [s.value for s in samples if s.name.removeprefix("vllm:") in gauges] == [0, 0, 0]

    def complete(self, prompt="Hello", **body):
        return self.http.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | body)

    def stream(self, prompt="Hello", **body):
        """Start a long request. The result is its open response."""
        body = {"prompt": prompt, "max_tokens": 30000, "ignore_eos": True, "stream": True} | body
        request = self.http.build_request("POST", "/v1/completions", json=body)
        return self.http.send(request, stream=True)

    def metric(self, name, **labels):
        samples = [s for s in self._samples() if s.name == name]
        [value] = [s.value for s in samples if labels.items() <= s.labels.items()]
        return value

    def _samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]


def events(response):
    for line in response.iter_lines():
        if line and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


class Processes:
    """Starts commands, and ends the ones that a test leaves running."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.db = f"sqlite:///{folder}/audit.db"
        self.spool = folder / "spool"

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.started:
            if hasattr(process, "http"):
                process.http.close()
            process.kill()
            if failure or "PYTEST_CURRENT_TEST" in os.environ:  # a fixture is told of no failure
                print(process.log)

    def unshipped(self):
        return spool.segments(self.spool)

    def start(self, kind, *args):
        self.started.append(kind(self.folder / f"{len(self.started)}.log", args))
        return self.started[-1]

    def scheduler(self, *flags):
        process = self.start(Process, "scheduler", "--port", 0, "--db", self.db, *flags)
        process.address = process.wait_for(r"Scheduling by \S+ at (\S+),")[1]
        return process

    def node(self, model, *flags, command="node"):
        ports = ["--port", 0, "--grpc-port", 0]
        common = [*ports, "--spool", self.spool, "--scheduler-timeout", 60]
        return self.start(NodeProcess, command, model, *common, *flags).ready().connected()

    def router(self, model, nodes, scheduler, *flags):
        """It is not `ready` until one of the nodes is."""
        ports = ["--port", 0, "--grpc-port", 0]
        peers = ["--nodes", ",".join(nodes), "--scheduler", scheduler]
        return self.start(
            NodeProcess, "router", model, *ports, *peers, "--spool", self.spool, *flags
        )

    def serve(self, model, *flags):
        return self.node(model, "--db", self.db, *flags, command="serve")
