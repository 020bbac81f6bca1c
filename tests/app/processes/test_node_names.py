"""Several nodes on one host, with one spool."""

import json
import socket

import psutil
import pytest

from kvplane.app.cli import main
from kvplane.app.processes.preparing import node_name
from kvplane.common.errors import UserError
from support.processes import events, eventually, story


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "gpu:8000"),
        ("--host 0.0.0.0 --port 8001", "gpu:8001"),
        ("--host 127.0.0.2", "gpu:127.0.0.2:8000"),
        ("--port 0", "gpu:50051"),
        ("--port 0 --grpc-port 0", "gpu:seat"),
        ("--node-name blue", "blue"),
    ],
)
def test_a_nodes_name(flags, name):
    assert node_name(main.parse(["serve", "model", *flags.split()]), "gpu", "seat") == name


@pytest.mark.parametrize("name", ["", "two words", "line\n", "x" * 254])
def test_a_name_is_one_plain_word(name):
    with pytest.raises(UserError, match="without spaces"):
        main.parse(["serve", "model", "--node-name", name])


@pytest.mark.system
def test_a_killed_nodes_request_is_lost_and_its_neighbours_is_not(processes, tiny_model, capsys):
    def listed(*flags):
        capsys.readouterr()
        assert main.run(["requests", "--json", "--db", processes.db, *flags]) == 0
        return {row["id"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}

    flags = "--fake-step-ms", 20, "--scheduler", processes.scheduler().address
    nodes = [processes.node(tiny_model, *flags) for _ in range(2)]
    streams = [events(node.stream()) for node in nodes]
    doomed, neighbour = (next(stream)["id"] for stream in streams)
    eventually(lambda: len(listed()) == 2)
    assert len({row["node"] for row in listed().values()}) == 2
    for child in psutil.Process(nodes[0].popen.pid).children():
        child.kill()
    nodes[0].kill()

    successor = processes.node(tiny_model, *flags, "--node-name", "blue")
    served = successor.complete(max_tokens=1).json()["id"]
    assert story(processes.db, served)["node"] == "blue"
    outcomes = {
        name: row["outcome"] for name, row in listed("--node", socket.gethostname()).items()
    }
    assert outcomes == {doomed: "lost", neighbour: "unfinished", served: "length"}
    assert list(listed("--node", "blue")) == [served]
