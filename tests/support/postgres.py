"""Throwaway PostgreSQL servers and PgBouncers on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support import needs
from support.processes import eventually, free_port

_USER = "postgres" if os.geteuid() == 0 else None  # neither program runs as root
# Popen's `user` would call fork() in place of vfork(), and gRPC's fork handler can hang in it.
_AS_USER = ["setpriv", f"--reuid={_USER}", f"--regid={_USER}", "--clear-groups"] if _USER else []


class Server:
    def __init__(self, programs, folder):
        self.programs, self.folder, self.port = programs, folder, free_port()
        self._names = (f"audit{number}" for number in itertools.count())

    @property
    def pid(self):
        return int((self.folder / "data/postmaster.pid").read_text().split()[0])

    def run(self, program, *args):
        command = [*_AS_USER, self.programs / program, "-D", self.folder / "data", *args]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c fsync=off"
        self.run("pg_ctl", "-l", self.folder / "log", "-w", "-o", options, "start")

    def stop(self):
        self.run("pg_ctl", "-m", "immediate", "stop")

    def execute(self, *statements):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def url(self, name):
        return f"postgresql://kvplane@127.0.0.1:{self.port}/{name}"

    def new_database(self, encoding=None):
        name = next(self._names)
        options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0" if encoding else ""
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    @contextmanager
    def standby(self):
        """A copy that follows this server, and takes no writes until it is promoted."""
        with _folder() as folder:
            copy = Server(self.programs, folder)
            copy.run("pg_basebackup", "-d", self.url(""), "-R", "--checkpoint=fast", "--no-sync")
            with _started(copy):
                yield copy

    @contextmanager
    def pgbouncer(self):
        """Yield its port. Each transaction gets the other of two connections to the server."""
        program = needs.program("pgbouncer")
        port = free_port()
        with _folder() as folder:
            (folder / "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.port} user=kvplane\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
                "auth_type = any\npool_mode = transaction\n"
                "default_pool_size = 2\nmin_pool_size = 2\nserver_round_robin = 1\n"
            )
            command = [program, "--quiet", *(["--user", _USER] if _USER else []), "pgbouncer.ini"]
            with subprocess.Popen(command, cwd=folder) as process:
                try:
                    eventually(lambda: process.poll() is not None or _listens(port))
                    assert process.poll() is None
                    yield port
                finally:
                    process.kill()


def _listens(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if _USER:
            shutil.chown(folder, _USER)
        yield Path(folder)


@contextmanager
def _started(server):
    server.start()
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def running():
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    if not found[0]:
        needs.missing("PostgreSQL's server programs")
    with _folder() as folder:
        server = Server(Path(found[0]).parent, folder)
        server.run("initdb", "-A", "trust", "-U", "kvplane", "-E", "UTF8", "--no-sync")
        with _started(server):
            yield server
