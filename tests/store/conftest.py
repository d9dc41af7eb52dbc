import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

PASSWORD = "open/sesame@9"


class Server:
    """A real PostgreSQL on loopback."""

    def __init__(self, programs, folder):
        self.programs, self.folder, self.numbers = programs, folder, itertools.count()
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(folder, self.user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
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


@pytest.fixture(params=["sqlite", "postgres"])
def new_location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_store
    numbers = itertools.count()
    return lambda: str(tmp_path / f"{next(numbers)}.db")
