import copy
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

PASSWORD = "open/sesame@9"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    """A real PostgreSQL on loopback."""

    def __init__(self, programs, folder):
        self.programs, self.folder, self.numbers = programs, folder, itertools.count()
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(folder, self.user)
        self.port = free_port()
        (folder / "password").write_text(PASSWORD)
        self.run("initdb", "-U", "tester", "-A", "scram-sha-256", "--pwfile=password", "--no-sync")

    def run(self, program, *arguments):
        command = [self.programs / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)

    def control(self, action):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c fsync=off"
        self.run("pg_ctl", "-w", "-l", "log", "-m", "fast", "-o", options, action)

    def url(self, password="open%2Fsesame%409"):
        return f"postgresql://tester:{password}@127.0.0.1:{self.port}/postgres"

    def new_store(self):
        return f"{self.url()}?schema=store{next(self.numbers)}"

    def execute(self, sql):
        with psycopg.connect(self.url()) as connection:
            connection.execute(sql)


@pytest.fixture(scope="session")
def postgres():
    if not (programs := os.environ.get("EMBEDX_TEST_POSTGRES")):
        pytest.skip("set EMBEDX_TEST_POSTGRES to the bin folder of a PostgreSQL with pgvector")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(programs), Path(folder))
        server.control("start")
        yield server
        server.control("stop")


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    """In transaction mode, with so few connections that clients must share them."""
    if not (program := os.environ.get("EMBEDX_TEST_PGBOUNCER")):
        pytest.skip("set EMBEDX_TEST_PGBOUNCER to PgBouncer's program")
    pooler, folder = copy.copy(postgres), postgres.folder
    pooler.port = free_port()
    (folder / "users").write_text(f'"tester" "{PASSWORD}"')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {pooler.port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\nserver_login_retry = 0\n"
    )
    options = {"cwd": folder, "user": postgres.user, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "pgbouncer.ini"], **options) as running:
        for _ in range(100):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", pooler.port)):
                    break
            time.sleep(0.1)
        yield pooler
        running.kill()


def pytest_generate_tests(metafunc):
    if "new_location" in metafunc.fixturenames:
        pooled = ["pgbouncer"] if metafunc.definition.get_closest_marker("contract") else []
        metafunc.parametrize("new_location", ["sqlite", "postgres", *pooled], indirect=True)


@pytest.fixture
def new_location(request, tmp_path):
    if request.param != "sqlite":
        return request.getfixturevalue(request.param).new_store
    numbers = itertools.count()
    return lambda: str(tmp_path / f"{next(numbers)}.db")
