import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from kvplane.app.cli import main
from support.flags import COMMANDS
from support.processes import free_port, kvplane

LOCAL = ["--port", "0", "--grpc-port", "0", "--spool", "spool"]


def test_help_imports_nothing_heavy():
    program = (
        "import atexit, sys; from kvplane.app.cli.main import main; atexit.register(lambda: "
        "print(*{'numpy', 'grpc', 'torch', 'sqlalchemy', 'msgspec'} & sys.modules.keys())); "
        "main()"
    )
    command = [sys.executable, "-P", "-c", program, "serve", "--help"]
    *shown, heavy = subprocess.check_output(command, text=True).splitlines()
    assert heavy == ""
    assert "--num-gpu-blocks-override" in " ".join(shown)


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.run(["--version"])
    assert capsys.readouterr().out == f"kvplane {version('kvplane')}\n"


@pytest.mark.parametrize("words", ["", "audit", *COMMANDS])
def test_every_command_has_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.run([*words.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: kvplane {words}")


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ([], "required: COMMAND"),
        (["serve", "m", "--kv-blocks", "0"], "'0' is not a whole number from 1"),
        (["serve", "m", "--port", "99999"], "from 0 to 65535"),
        (["serve", "m", "--scheduling-policy", "lifo"], "choose from"),
        (
            ["serve", "m", "--sheduling-policy=slo"],
            "nearest is --scheduling-policy). See `kvplane serve",
        ),
        (["explain", "cmpl-1", "--db", "sqlite+aiosqlite:///audit.db"], "not supported"),
        (["explain", "cmpl-1"], "no audit database at"),
        (["explain", "cmpl-1", "--db", f"sqlite:///{__file__}"], "not a database"),
        (["scenario", "nothing.json"], "Cannot read nothing.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message_and_status_2(args, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main.run(args) == 2
    assert complaint in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["node", "m", "--scheduler", "http://127.0.0.1:1"], "is not HOST:PORT"),
        (["scheduler", "--db", "mysql://127.0.0.1/audit"], "not supported"),
        *(
            pytest.param(args, complaint, marks=pytest.mark.system)
            for args, complaint in [
                (["serve", "./no-such-folder", *LOCAL], "no-such-folder"),
                (["serve", "m", *LOCAL, "--db", "audit.db"], "Give sqlite:///FILE"),
                (["serve", "m", *LOCAL, "--spool", "/dev/null/spool"], "writable folder with"),
                (["scheduler", "--db", "sqlite:///no/such/audit.db"], "does not exist"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_that_cannot_start_says_why_with_status_2(args, complaint, tmp_path):
    run = kvplane(*args, cwd=tmp_path)
    assert run.returncode == 2
    assert complaint in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named_before_anything_loads(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = kvplane("serve", "m", *LOCAL, flag, taken.getsockname()[1], cwd=tmp_path)
    assert run.returncode == 2
    assert f"in use. Choose another {flag}" in run.stderr


def test_a_database_error_does_not_show_the_password():
    run = kvplane("explain", "x", "--db", f"postgresql://ann:hunter2@127.0.0.1:{free_port()}/audit")
    assert run.returncode == 2
    assert "ann:***@" in run.stderr
    assert "hunter2" not in run.stderr
