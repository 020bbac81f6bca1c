"""What a newcomer types either works, or gets its cause and cure."""

import json
import os
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import grpc
import pytest
import trustme

from kvplane.app.cli import main
from kvplane.app.processes.preparing import prepare
from kvplane.common.access import Access
from kvplane.common.errors import UserError
from kvplane.tools.simulator.real_node import real_node
from support.flags import flags_of
from support.processes import kvplane


def parse(line):
    return flags_of(line.split())


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("serve m --queue-timeout 1m30s", "queue_timeout", 90 * 10**9),
        ("serve m --scheduler-timeout 200ms", "scheduler_timeout", 0.2),
        ("serve m --shutdown-timeout 0s", "shutdown_timeout", 0),
        ("serve m --swap-space 512MiB", "swap_space", 0.5),
        ("serve m --swap-space 4", "swap_space", 4),
        ("serve m --spool-max-bytes 2GiB", "spool_max_bytes", 2 << 30),
        ("serve m --spool-max-bytes 2000", "spool_max_bytes", 2000),
        ("serve m", "spool_max_bytes", 1 << 30),
        ("serve m --host [::1]", "host", "::1"),
        ("serve m --host ::", "host", "::"),
        ("fit m --memory 80GiB --max-model-len auto", "max_model_len", None),
        ("simulate t --max-model-len auto", "max_model_len", None),
    ],
)
def test_a_value_is_taken_in_the_forms_that_other_flags_take(line, name, value):
    assert getattr(parse(line), name) == value


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--db sqlite:///a.db explain x", "--db goes after the command's name"),
        ("audit --db=sqlite:///a.db verify", "--db goes after the command's name"),
        ("serve m --host=", "is not an address or name"),
        ("scheduler --host 127.0.0.1:9000", "A port goes in --port"),
        ("ui --host http://localhost", "is not an address or name"),
        ("serve m --spool-max-bytes 0", "such as 1GiB"),
        ("serve m --queue-timeout 0s", "seconds above 0"),
        ("requests --slower-than 5", "such as 500ms"),
    ],
)
def test_a_slip_gets_its_cure(line, complaint):
    with pytest.raises(UserError, match=complaint):
        parse(line)


def test_too_long_a_context_is_refused_before_the_weights_are_looked_for(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "m", ignore=lambda *_: ["model.safetensors"])
    settings = main.parse(["serve", str(folder), "--max-model-len", "1M"])
    with pytest.raises(UserError, match="--max-model-len is 1048576, but the model's context is"):
        prepare(settings, scheduler="", access=Access(), spool=tmp_path)


def test_bench_names_a_grpc_port(capsys):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert main.run(["bench", f"127.0.0.1:{port}"]) == 2
    finally:
        server.stop(None)
    assert "Give the HTTP port" in capsys.readouterr().err


def test_bench_says_how_to_trust_an_authority(capsys):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.handle_request, daemon=True).start()
        assert main.run(["bench", f"https://127.0.0.1:{server.server_port}"]) == 2
    assert "set SSL_CERT_FILE" in capsys.readouterr().err


@pytest.mark.system
def test_calibration_passes_over_the_variables_of_a_node(tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key")
    monkeypatch.setenv("KVPLANE_LOG_LEVEL", "error")
    with real_node(str(tiny_model), ["--fake-step-ms=1", "--kv-blocks=8"]) as node:
        assert node.pool_tokens == 128


@pytest.mark.system
def test_no_progress_bar_spoils_a_json_log(tiny_model):
    flags = ["--kv-blocks", 64, "--max-tokens", 1]
    run = kvplane(
        "generate", tiny_model, "a", *flags, env=os.environ | {"KVPLANE_LOG_FORMAT": "json"}
    )
    assert run.returncode == 0
    assert "engine" in {json.loads(line)["process"] for line in run.stderr.splitlines()}
