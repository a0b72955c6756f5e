"""A real, temporary PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import psycopg2

PASSWORD = "s3cret-pa55"


def find_postgres_bin():
    """Return the directory of PostgreSQL's programs: Debian's newest version, or else the one on PATH."""
    bin_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name))
    initdb_path = shutil.which("initdb", path=os.pathsep.join([*map(str, bin_directories[-1:]), *os.get_exec_path()]))
    assert initdb_path, "These tests need PostgreSQL's initdb. On Debian: apt-get install postgresql"
    return Path(initdb_path).resolve().parent


class PostgresServer:
    """A new database cluster in `directory`, on a free port. `settings` are lines of postgresql.conf."""

    def __init__(self, directory, *settings):
        self.home_directory, self._database_numbers = directory, count()
        # PostgreSQL does not run as root.
        self._account = {"user": "nobody"} if os.geteuid() == 0 else {}
        (directory / "password").write_text(PASSWORD)
        if self._account:
            for path in (directory, directory / "password"):
                shutil.chown(path, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._run_program(
            "initdb",
            "-U",
            "carrot",
            # The default, SCRAM, derives a key at each connection.
            "-A",
            "md5",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
        )
        with (directory / "data/postgresql.conf").open("a") as file:
            network_settings = (f"port={self.port}", "listen_addresses='127.0.0.1'", "unix_socket_directories=''")
            file.write("\n".join((*network_settings, *settings)))

    def _run_program(self, program, *arguments):
        command = [find_postgres_bin() / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.home_directory, check=True, capture_output=True, **self._account)

    def start(self):
        """Start the server, and wait until it accepts connections."""
        self._run_program("pg_ctl", "start", "--wait", "--log", "server.log")

    def stop(self):
        """Stop the server immediately, without a checkpoint."""
        self._run_program("pg_ctl", "stop", "--mode", "immediate")

    @contextmanager
    def simulate_outage(self):
        """Keep the server stopped for the duration of the `with` block."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def get_url(self, database):
        """Return the connection URL of `database`, including the password."""
        return f"postgresql://carrot:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"db{next(self._database_numbers)}"
        execute_sql(self.get_url("postgres"), f"CREATE DATABASE {name} STRATEGY file_copy")
        return self.get_url(name)


def execute_sql(url, sql):
    """Execute `sql` on a new autocommit connection, and return its rows, if any."""
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def run_postgres(*settings):
    """Yield a running `PostgresServer`, and delete it on exit."""
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(Path(directory), *settings)
        server.start()
        try:
            yield server
        finally:
            server.stop()
